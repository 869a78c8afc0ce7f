import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechuq
from mechuq import Decoding, MechuqError, hooks
from mechuq.flue.layers import adaptive_blocks, cosines, fixed_block
from mechuq.flue.paper import flue
from mechuq.flue.sampler import block_sizes, sweep
from mechuq.model.prompts import Prompter
from tests import tiny

SHORT = Decoding(5, multiline=True)


def blocks(*sizes):
    return torch.block_diag(*(torch.full((size, size), 0.8) for size in sizes)).fill_diagonal_(1)


@pytest.mark.parametrize(
    ("similarity", "expected"),
    [(blocks(6, 3, 1), [6, 7, 8]), (blocks(6, 2), [6, 7]), (blocks(5, 1, 1), [6]), (blocks(1), [0])],
)
def test_the_fixed_block_is_the_longest_that_ends_late(similarity, expected):
    assert fixed_block(similarity, 0.25) == expected


def test_all_pairs_of_a_block_are_similar_and_not_just_neighbours():
    similarity = 1 - 0.1 * (torch.arange(8)[:, None] - torch.arange(8)).abs()
    assert fixed_block(similarity, 0.25) == [5, 6, 7]


@pytest.mark.parametrize("beta", [0.5, 1.0, 1.2, 100])
def test_adaptive_blocks_follow_the_papers_equations(beta):
    states = torch.randn(6, 7, 16, generator=torch.Generator().manual_seed(0)).cumsum(1)
    for token, used in zip(states.numpy(), adaptive_blocks(states, beta), strict=True):
        unit = token / np.linalg.norm(token, axis=1, keepdims=True)
        average = np.mean([unit[i] @ unit[j] for i, j in itertools.combinations(range(7), 2)])
        chosen = [i for i in range(7) if np.mean([unit[i] @ unit[j] for j in range(7) if j != i]) > beta * average]
        assert used.nonzero()[:, 0].tolist() == (list(range(min(chosen), max(chosen) + 1)) if chosen else [6])


@pytest.mark.parametrize("name", [name for name in tiny.MODELS if name.startswith(("llama", "gemma2"))])
def test_sample_layers_equals_the_hook_in_a_plain_pass(model_of, name):
    model = model_of(name)
    found = mechuq.sample_layers(model.lens, "Who?", seed=3, layers="1-3", decoding=SHORT)
    prompt = Prompter(model.text).prompt(mechuq.Example("", "Who?")).ids[None]
    whole = tiny.hf_model(name).generate(prompt, do_sample=False, max_new_tokens=5)
    answer = whole[:, prompt.shape[1] :]
    mix = hooks.mix_layers(model.readout, [1, 2, 3], seed=3, positions=slice(-6, -1))
    model.lens.run_with_hooks(whole, fwd_hooks=mix)
    assert found.answer == model.text.decode(answer[0].tolist()).strip() and found.layers == [1, 2, 3]
    assert_close(found.measures, {key: value[0] for key, value in mix.measures(answer).items()}, atol=1e-3, rtol=0)
    assert_close(found.similarity[1:, 1:], cosines(mix.states[0]).mean(0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in tiny.MODELS if name.startswith(("llama", "gemma2"))])
@pytest.mark.parametrize("layers", ["fixed", "adaptive"])
def test_sample_layers_equals_the_page_of_plain_hooks(model_of, name, layers):
    model, options = model_of(name), {"epsilon": 0.6, "beta": 0.9, "samples": 4, "alpha": 0.5, "seed": 3}
    found = mechuq.sample_layers(model, "Who?", layers=layers, decoding=SHORT, **options)
    prompt, answer = found.ids.split([len(found.prompt), len(found.tokens)])
    assert len(found.layers) > 1 and found.measures["mutual_information"].max() > 0.01
    assert_close(
        found.measures, flue(model.lens, prompt, answer, adaptive=layers == "adaptive", **options), atol=1e-3, rtol=0
    )


def test_an_adaptive_token_gets_what_its_block_would_give(model):
    found = mechuq.sample_layers(model, "Who?", answer="Ann Lee", layers="adaptive")
    for token, used in enumerate(found.used):
        fixed = mechuq.sample_layers(model, "Who?", answer="Ann Lee", layers=used.nonzero()[:, 0].tolist())
        assert_close(found.token_uncertainty[token], fixed.token_uncertainty[token])


def test_it_says_so_when_no_block_is_useful(model):
    with pytest.warns(UserWarning, match="nothing to mix"):
        found = mechuq.sample_layers(model, "Who?", answer="Ann", epsilon=0)
    assert found.layers == [3] and "nothing to mix" in found._repr_html_()


def test_the_sweeps_equal_separate_runs(model):
    states, tokens = torch.randn(3, 4, tiny.D_MODEL, generator=torch.Generator().manual_seed(0)), torch.zeros(3).long()
    by_size, by_sample = sweep(hooks.Mixer(model.readout), states, [1, 2, 3])
    assert block_sizes([1, 2, 3]) == [1, 2, 3, 4]
    for size in range(1, 5):
        alone = hooks.Mixer(model.readout).measure(states[:, -size:], range(4 - size, 4), tokens)
        assert_close(by_size[:, size - 1], alone[:, 0])
    fewer = hooks.Mixer(model.readout, samples=4).measure(states[:, 1:], [1, 2, 3], tokens)
    assert_close(by_sample[:, :4].mean(1), fewer[:, 0])


def test_it_shows_itself_as_coloured_text(model):
    found = mechuq.sample_layers(model, "Who?", answer="<i>北", epsilon=1)
    page = found._repr_html_()
    assert "<i>" not in page and "&lt;" in page and "北" in page and page.count("<span title") == len(found.tokens)
    assert found.to_frame()["mean_entropy"].tolist() == found.token_uncertainty.tolist()
    assert "Who?" in page and "Who?" in repr(found)
    assert found.plot_similarity().layout.shapes[0].x1 == 3.5


def test_it_draws_every_token_at_the_size_asked_for(model):
    found = mechuq.sample_layers(model, "Who?", answer="<b> and so on, " * 3, epsilon=1)
    figure = found.plot(width="3in", height="5in", title="Mine")
    assert (figure.layout.width, figure.layout.height, figure.layout.title.text) == (288, 480, "Mine")
    assert len(figure.data) > 1 and figure.layout.xaxis.ticktext[0] == "&lt;"
    assert np.concatenate([bars.y for bars in figure.data]).tolist() == found.token_uncertainty.tolist()
    assert found.plot(["mean_entropy", "surprisal"]).data[1].y[0] == found.measures["surprisal"][0]
    with pytest.raises(MechuqError, match="Unknown token measure"):
        found.plot("entropy")


def test_the_cosine_maps_data_and_the_cache_are_one_call_away(model):
    found = mechuq.sample_layers(model, "Who?", answer="Ann Lee", layers="2-3")
    table, cache = found.similarity_frame().set_index(["layer", "other"]), found.cache(model)
    first, last = (cache["resid_post", layer][0, len(found.prompt) - 1 : -1].detach() for layer in (1, 3))
    assert table["cosine"][1, 3] == pytest.approx(torch.cosine_similarity(first, last).mean().item(), abs=1e-4)
    assert table.index[table["in_block"]].tolist() == [(2, 2), (2, 3), (3, 2), (3, 3)]


def test_an_empty_answer_has_no_tokens(model):
    found = mechuq.sample_layers(model, "Who?", answer="", epsilon=1)
    assert found.token_uncertainty.shape == (0,) and not len(found.plot().data[0].y)


@pytest.mark.parametrize(
    "options", [{"layers": "late"}, {"layers": [4]}, {"layers": []}, {"alpha": 0}, {"epsilon": -1}]
)
def test_bad_settings_are_refused(model, options):
    with pytest.raises(MechuqError):
        mechuq.sample_layers(model, "Who?", answer="Ann", **options)
