"""A run records the user's hooks that act on its model."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from mechuq import Edit, MechuqError, hooks
from mechuq.runs.interventions import watching
from tests import tiny

Z, RESID = "blocks.1.attn.hook_z", "blocks.1.hook_resid_pre"
HEAD = 0


def vector(seed):
    return torch.randn(tiny.D_MODEL, generator=torch.Generator().manual_seed(seed))


def zero_head(z, hook, head):
    z[:, :, head] = 0


def zero_global_head(z, hook):
    zero_head(z, hook, HEAD)


def steering(seed):
    added = vector(seed)
    return [(RESID, lambda x, hook: x + added)]


def only_late(seed):
    def steer(x, hook):
        if x.shape[1] < 20:
            return x
        x = x.clone()
        x[:, 19] += vector(seed)
        return x

    return [(RESID, steer)]


def through_a_module(seed):
    linear = torch.nn.Linear(tiny.D_MODEL, tiny.D_MODEL, bias=False)
    linear.weight.data = torch.diag(vector(seed))
    return [(RESID, lambda x, hook: linear(x))]


def keeping_a_log(seed):
    def steer(log, x, hook):
        log.append(x.shape)
        return x + vector(seed) + 0.1 * torch.randn_like(x)

    return [(RESID, partial(steer, []))]


class Moving:
    def __init__(self, seed):
        self.vector = vector(seed)

    def __call__(self, x, hook):
        self.vector = self.vector.to(x.device)
        return x + self.vector


class Steer:
    """`update` returns nothing where it is a dict's."""

    def __init__(self, seed):
        self.vector = vector(seed)

    def update(self, x):
        return x + self.vector


def through_a_method(seed):
    steer = Steer(seed)
    return [(RESID, lambda x, hook: steer.update(x))]


def unseen_by_autograd(seed):
    def scale(x, hook):
        x.data.numpy()[:] *= seed + 2

    return [(RESID, scale)]


def describe_hooks(model):
    """Those that act in one pass."""
    with watching(model) as acting, torch.no_grad():
        stored = acting.describe()
        model.lens(torch.arange(24)[None])
        return acting.updated(stored)["interventions"]


ACTING = {
    "update": through_a_method,
    "data": unseen_by_autograd,
    "generated": lambda seed: [(RESID, lambda x, hook: x + vector(seed) if x.shape[1] == 1 else None)],
    "partial": lambda head: [(Z, partial(zero_head, head=head))],
    "closure": steering,
    "late": only_late,
    "module": through_a_module,
    "log": keeping_a_log,
    "object": lambda seed: [(RESID, Moving(seed))],
    "in place": lambda seed: [(RESID, lambda x, hook, by=seed + 2: (x.mul_(by), None)[1])],
    "edit": lambda head: Edit.ablate("z", 1, heads=[head]).hooks(),
    "noise": lambda seed: hooks.noise(vector(seed).expand(2, -1)),
}


@pytest.mark.parametrize("make", ACTING.values(), ids=ACTING)
def test_the_same_hook_resumes_and_no_other(run_in, model, make):
    first = make(0)
    for limit, own in enumerate([first, first, make(0)], 1):
        with model.lens.hooks(fwd_hooks=own):
            assert len(run := run_in(limit=limit)) == limit
    assert "Acting on the model: a hook (" in run.summary()
    with pytest.raises(MechuqError, match="acting on it, not nothing"):
        run_in(limit=3)
    with pytest.raises(MechuqError, match="hook"), model.lens.hooks(fwd_hooks=make(1)):
        run_in(limit=4)


@pytest.mark.parametrize("name", [name for name in tiny.MODELS if name.startswith("llama")])
def test_the_digest_alone_tells_hooks_apart(model_of, name):
    def describe(own):
        with model_of(name).lens.hooks(fwd_hooks=own):
            return describe_hooks(model_of(name))

    assert [kind for kind, make in ACTING.items() if describe(make(0)) == describe(make(1))] == ["generated"]


@pytest.mark.parametrize("make", ACTING.values(), ids=ACTING)
@pytest.mark.parametrize("limit", [2, 3])
def test_a_clean_run_takes_no_hook_that_acts_and_stays_as_it_was(run_in, model, make, limit):
    before = run_in(limit=2)
    with model.lens.hooks(fwd_hooks=make(0)), pytest.raises(MechuqError, match="with nothing acting on it, not a hook"):
        run_in(limit=limit)
    assert before.reopen(None).manifest == before.manifest


def test_a_hook_that_first_acts_in_the_middle_of_a_run_has_no_result_stored(run_in, model):
    passes = []

    def sleeping(x, hook):
        passes.append(0)
        return 2 * x if len(passes) > 8 else x

    first = run_in(limit=1)
    with model.lens.hooks(fwd_hooks=[(RESID, sleeping)]), pytest.raises(MechuqError, match="nothing acting on it"):
        run_in(limit=8)
    assert len(first.reopen(None)) == 1


def test_a_hook_that_reads_a_file_is_known_by_its_effect(run_in, model, tmp_path):
    path = tmp_path / "vector.pt"
    with model.lens.hooks(fwd_hooks=[(RESID, lambda x, hook: x + torch.load(path))]):
        torch.save(vector(0), path)
        assert [len(run_in(limit=limit)) for limit in (1, 2)] == [1, 2]
        torch.save(vector(1), path)
        with pytest.raises(MechuqError, match="another effect"):
            run_in(limit=2)


def test_a_global_counts_and_a_clean_run_takes_no_hook(run_in, model, monkeypatch):
    run_in("clean", limit=1)
    with model.lens.hooks(fwd_hooks=[(Z, zero_global_head)]):
        with pytest.raises(MechuqError, match=r"with nothing acting on it, not a hook \(blocks.1.attn.hook_z;"):
            run_in("clean", limit=1)
        before = describe_hooks(model)
        monkeypatch.setitem(globals(), "HEAD", 1)
        assert describe_hooks(model) != before


def test_torchs_own_hooks_count(run_in, model):
    mlp = model.lens.original_model.model.layers[1].mlp
    with mlp.register_forward_hook(lambda module, inputs, output: output * 2):
        assert "layers.1.mlp" in run_in(limit=1).summary()
    with mlp.register_forward_hook(lambda module, inputs, output: output * 3), pytest.raises(MechuqError):
        run_in(limit=1)
    with mlp.register_forward_hook(lambda module, inputs, output: output):
        assert describe_hooks(model) == []


def test_hooks_that_only_read_come_and_go_and_see_no_trial(run_in, model):
    seen, store = [], {}

    def keep(x, hook, into):
        into[hook.name] = x.detach()
        return x

    reading = [(RESID, lambda x, hook: seen.append(x)), (Z, partial(keep, into=store))]
    reading += hooks.record(store, [2]) + hooks.mix_layers(model.readout, [3])
    run_in(limit=1)
    with model.lens.hooks(fwd_hooks=reading):
        run_in(limit=2)
        assert seen
        with model.lens.hooks(fwd_hooks=steering(0)):
            stored = run_in("steered", limit=1).manifest["model"]
            seen.clear()
            with watching(model) as acting:
                assert acting.effect(stored) and not seen
    assert len(run_in(limit=3)) == 3


@pytest.mark.skipif(tiny.LENS_3, reason="its bridge has no get_caching_hooks")
def test_the_lens_own_caching_hooks_only_read(model):
    _, caching, _ = model.lens.get_caching_hooks(RESID)
    with model.lens.hooks(fwd_hooks=caching):
        assert caching and describe_hooks(model) == []


def test_a_hook_that_another_feeds_resumes(run_in, model):
    kept = {}
    pair = [(RESID, lambda x, hook: kept.update(mean=x.mean())), (Z, lambda z, hook: z + kept["mean"])]
    with model.lens.hooks(fwd_hooks=pair):
        assert [len(run_in(name, limit=limit)) for name in "ab" for limit in (1, 2)] == [1, 2, 1, 2]


def test_the_description_is_the_same_in_another_process(model, folder_of):
    script = (
        "import sys, mechuq\nfrom tests.runs.test_hooked_models import described\n"
        "print(described(mechuq.load(sys.argv[1], 'cpu')))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, folder_of("llama")], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == str(described(model))


def described(model):
    with model.lens.hooks(fwd_hooks=[hook for make in ACTING.values() for hook in make(0)]):
        return describe_hooks(model)
