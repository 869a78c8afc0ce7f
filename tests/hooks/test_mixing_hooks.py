import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import beta, entropy, kstest
from torch.testing import assert_close

from mechuq import MechuqError, hooks
from tests import tiny

IDS = tiny.random_ids(10)[None]
LAST = tiny.N_LAYERS - 1


def plain_readout(lens):
    return lambda resid: lens.unembed(lens.ln_final(resid))


@pytest.mark.parametrize("alpha", [0.3, 1.0])
def test_measures_equal_plain_numpy(model, alpha):
    layers, lens = [1, 2, 3], model.lens
    mix = hooks.mix_layers(plain_readout(lens), layers, samples=5, alpha=alpha, seed=7, positions=slice(5, -1))
    lens.run_with_hooks(IDS, fwd_hooks=mix)
    found = mix.measures(IDS[:, 6:])

    source = tiny.hf_model()
    source.model.norm, norm = torch.nn.Identity(), source.model.norm  # so that the last state is not normalised
    with torch.no_grad():
        states = source(IDS, output_hidden_states=True).hidden_states
        logits = np.stack([source.lm_head(norm(states[layer + 1]))[0, 5:-1].numpy() for layer in layers])
    shape = (5, tiny.VOCABULARY)
    gammas = np.stack([np.random.default_rng([7, layer]).standard_gamma(alpha, shape, np.float32) for layer in layers])
    probs = softmax(np.einsum("ksv,ktv->stv", gammas / gammas.sum(0), logits), axis=-1)
    mean, total = entropy(probs, axis=-1).mean(0), entropy(probs.mean(0), axis=-1)
    surprisal = -np.log(probs[:, range(4), IDS[0, 6:]]).mean(0)
    for name, expected in zip(hooks.MEASURES, (mean, total, total - mean, surprisal), strict=True):
        np.testing.assert_allclose(found[name][0], expected, atol=1e-4)
    assert (total - mean).min() > 0.01


def test_each_vocabulary_entry_has_dirichlet_weights_of_its_own():
    logits = torch.zeros(3, 4000)
    logits[0] = 1
    logits[:, 0] = 0  # a fixed point, from which the mixed logits can be read back
    log_probs = hooks.Mixer(None, samples=2, alpha=2.0).mix(logits, [0, 1, 2])
    first, second = (log_probs[:, 1:] - log_probs[:, :1]).numpy()
    assert kstest(first, beta(2, 4).cdf).pvalue > 0.001
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06


@pytest.mark.parametrize("name", tiny.MODELS)
def test_the_last_layer_alone_gives_the_models_own_entropy(model_of, name):
    model = model_of(name)
    mix = hooks.mix_layers(model.readout, [LAST], positions=slice(None, -1))
    model.lens.run_with_hooks(IDS, fwd_hooks=mix)
    found = mix.measures(IDS[:, 1:])
    own = torch.distributions.Categorical(logits=tiny.hf_model(name)(IDS).logits[:, :-1].detach())
    assert_close(found["mean_entropy"], own.entropy(), atol=1e-3, rtol=0)
    assert_close(found["surprisal"], -own.log_prob(IDS[:, 1:]), atol=1e-3, rtol=0)
    assert found["mutual_information"].abs().max() < 1e-4


def generate(lens, ids, mix, **options):
    with lens.hooks(fwd_hooks=mix):
        written = lens.generate(ids, max_new_tokens=5, do_sample=False, stop_at_eos=False, verbose=False, **options)
    return written[:, ids.shape[1] :]


@pytest.mark.parametrize("name", [name for name in tiny.MODELS if name.startswith(("llama", "gpt2"))])
def test_in_the_lens_own_generate_it_changes_nothing_and_equals_teacher_forcing(model_of, name):
    lens = model_of(name).lens
    live = hooks.mix_layers(plain_readout(lens), [2, 3])
    answer = generate(lens, IDS, live)
    assert torch.equal(answer, generate(lens, IDS, []))
    forced = hooks.mix_layers(plain_readout(lens), [2, 3], positions=slice(9, -1))
    lens.run_with_hooks(torch.cat([IDS, answer], dim=1), fwd_hooks=forced)
    assert_close(live.measures(answer), forced.measures(answer), atol=1e-4, rtol=0)


def test_rows_of_a_padded_batch_are_as_if_alone(model):
    def run(ids, mask):
        mix = hooks.mix_layers(model.readout, [2, 3])
        with model.lens.hooks(fwd_hooks=mix):
            options = {"attention_mask": mask, "max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 1}
            answer = model.lens.original_model.generate(ids, do_sample=False, **options)[:, -4:]
        return mix.measures(answer)["total_entropy"]

    short = tiny.random_ids(6, seed=3)[None]
    batch = torch.cat([IDS, torch.nn.functional.pad(short, (4, 0), value=1)])
    alone = torch.cat([run(ids, torch.ones_like(ids)) for ids in (IDS, short)])
    assert_close(run(batch, (batch != 1).long()), alone, atol=1e-4, rtol=0)


def test_the_seed_fixes_the_weights_and_the_global_generator_is_untouched(model):
    def measure(seed):
        mix = hooks.mix_layers(model.readout, [2, 3], seed=seed)
        model.lens.run_with_hooks(IDS, fwd_hooks=mix)
        return mix.measures(IDS[:, :1])["mean_entropy"]

    state = torch.get_rng_state()
    assert measure(1) == measure(1) != measure(2)
    assert torch.equal(state, torch.get_rng_state())


def test_a_long_answer_is_read_out_a_few_tokens_at_a_time():
    sizes = []

    def readout(states):
        sizes.append(len(states))
        return torch.zeros(*states.shape[:2], 2**17)

    hooks.Mixer(readout, samples=1).measure(torch.zeros(40, 4, 8), range(4), torch.zeros(40, dtype=torch.long))
    assert sum(sizes) == 40 and max(sizes) <= 8


def test_misuse_is_named(model):
    with pytest.raises(MechuqError, match="at least one layer"):
        hooks.mix_layers(model.readout, [])
    mix = hooks.mix_layers(model.readout, [3])
    model.lens.run_with_hooks(IDS, fwd_hooks=mix)
    with pytest.raises(MechuqError, match="without the prompt"):
        mix.measures(IDS)
    mix.reset()
    with pytest.raises(MechuqError, match="have not run"):
        mix.measures(IDS[:, :1])
