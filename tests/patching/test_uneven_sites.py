"""Heads and neurons that only some layers have, or that differ in size from layer to layer."""

from functools import partial

import pytest
import torch

import mechuq
from mechuq import hooks, metrics
from tests import tiny

CLEAN, CORRUPT = tiny.random_ids(7), tiny.random_ids(7, seed=1)
assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=0, equal_nan=True)
pytestmark = pytest.mark.skipif(tiny.LENS_3, reason="TransformerLens 3.9 lacks these families")


@pytest.mark.parametrize(
    ("family", "site", "by", "layers"),
    [("lfm2", "z", "head", [2]), ("gemma4_text", "z", "head", [0, 1, 2, 3]), ("deepseek_v3", "post", "neuron", [0])],
)
@torch.no_grad()
def test_a_sweep_patches_the_layers_that_have_the_site(model_of, family, site, by, layers):
    model, units = model_of(family), {f"{by}s": [0, 3]}
    sweep = partial(mechuq.patch, model, CLEAN, CORRUPT, metrics.logit_difference(5, 6), by=by, **units)
    _, cache = model.lens.run_with_cache(CLEAN[None])

    def difference(fwd_hooks):
        logits = model.lens.run_with_hooks(CORRUPT[None], fwd_hooks=fwd_hooks)[0, -1]
        return logits[5] - logits[6]

    def restore(activation, hook, name, unit):
        activation[:, :, unit] = cache[name][:, :, unit]

    expected = torch.full((1, tiny.N_LAYERS, 2), torch.nan)
    for layer in layers:
        name = hooks.hook_name(site, layer)
        patched = [difference([(name, partial(restore, name=name, unit=unit))]) for unit in (0, 3)]
        expected[0, layer] = torch.stack(patched) - difference([])
    for method in ("exact", "reference", "screened"):
        assert_close(sweep(method=method).effects, expected)
    for found in (sweep(method="gradient"), sweep(ablate="mean"), sweep(ablate="zero")):
        assert torch.equal(found.effects.isnan(), expected.isnan())
        assert found.effects[0, layers].all()


def test_layers_that_all_lack_the_site_are_refused(model_of):
    with pytest.raises(mechuq.MechuqError, match=r"heads only in the layers \[2\]"):
        mechuq.patch(model_of("lfm2"), CLEAN, CORRUPT, metrics.entropy(), by="head", layers=[0, 1])


@pytest.mark.parametrize("family", ["lfm2", "gemma4_text"])
def test_explain_ablates_the_heads_that_there_are(model_of, family):
    model = model_of(family)
    why = mechuq.explain(model, "What is it?", answer="the", token=0)
    ids, token = why.ids[: len(why.prompt)], why.ids[len(why.prompt)]
    swept = mechuq.patch(model, ids, None, metrics.log_probability(token), by="head", ablate="mean", positions=-1)
    assert_close(why.heads[..., 0], swept.effects[0])
    assert len(why.parts["heads"]) == 4 * len(model.layers_with("z"))
    assert "NaN" not in why._repr_html_()
