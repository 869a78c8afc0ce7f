from functools import partial

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import mechuq
from mechuq import Edit, Marked, MechuqError, Noise, metrics
from mechuq.patching.pairs import paired
from tests import oracle, tiny

START, END = tiny.random_ids(3), tiny.random_ids(2, seed=1)
LONG_ANSWER = metrics.log_probability(" xqz")


def marked(subject):
    return Marked(torch.cat([START, torch.tensor(subject), END]), subject=slice(3, 3 + len(subject)))


PAIRS = [marked([20, 21, 22]), marked([23]), marked([24, 25])], [marked([20]), marked([26, 27, 28]), marked([29, 30])]


@pytest.mark.parametrize("options", [{}, {"direction": "corrupt"}, {"ablate": "mean"}, {"by": "position"}], ids=str)
@pytest.mark.parametrize("metric", [LONG_ANSWER, metrics.kl()], ids=["long", "kl"])
def test_unequal_pairs_and_longer_answers_equal_the_plain_loop(model, metric, options):
    assert len(LONG_ANSWER.target(model, 0, 1).forced) > 1
    fast, plain = (
        mechuq.patch(model, *PAIRS, metric, sites=["resid_pre", "mlp_out"], layers=[0, 2], method=method, **options)
        for method in ("exact", "reference")
    )
    assert plain.each.nan_to_num().abs().max() > 0.01
    assert_close(fast.each, plain.each, atol=1e-3, rtol=0, equal_nan=True)


@pytest.mark.parametrize("direction", ["restore", "corrupt"])
def test_patching_the_whole_last_layer_gives_the_other_pass(model, direction):
    found = mechuq.patch(model, *PAIRS, LONG_ANSWER, sites="resid_post", layers=model.n_layers - 1, direction=direction)
    gaps = mechuq.measure(model, PAIRS[0], LONG_ANSWER) - mechuq.measure(model, PAIRS[1], LONG_ANSWER)
    assert_close(found.each.flatten(), gaps if direction == "restore" else -gaps, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", ["exact", "reference", "gradient", "screened"])
def test_forced_tokens_are_patched_in_one_pass_with_the_prompt_s_last(model, method):
    sweep = partial(mechuq.patch, model, *PAIRS, LONG_ANSWER, sites="resid_post", layers=1, method=method)
    assert_close(sweep(by="position").each[..., -1], sweep(positions=-1).each, atol=1e-3, rtol=0)


def test_forced_tokens_are_no_part_of_a_mean(model):
    prompt, layer = PAIRS[0][0].prompt, 1
    mean = model.cache(prompt)["mlp_out", layer][0, 1:].mean(0)
    found = mechuq.patch(model, prompt, None, LONG_ANSWER, sites="mlp_out", layers=layer, positions=-1, ablate="mean")
    edit = Edit.ablate("mlp_out", layer, mean, positions=slice(-1, None))
    assert_close(found.restored.flatten(), mechuq.measure(model, prompt, LONG_ANSWER, edit), atol=1e-3, rtol=0)


def test_a_span_is_patched_from_its_own_counterparts(model):
    clean, corrupt = marked([20, 21, 22]), marked([26, 27])
    [pair] = paired(model, clean, corrupt, metrics.kl())
    assert pair.in_corrupt.tolist() == [0, 1, 2, 3, 4, 4, 5, 6] and pair.in_clean.tolist() == [0, 1, 2, 3, 5, 6, 7]
    metric = metrics.logit_difference(5, 6)
    found = mechuq.patch(model, clean, corrupt, metric, sites="resid_pre", layers=0, positions="subject")
    assert_close(found.restored.flatten(), mechuq.measure(model, marked([20, 22]), metric), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "corrupt",
    [marked([20]).prompt, Marked(marked([20]).prompt, other=3), Marked(marked([20]).prompt[1:], subject=2)],
)
def test_lengths_may_differ_only_in_spans_of_both(model, corrupt):
    with pytest.raises(MechuqError, match="Marked with"):
        mechuq.patch(model, marked([20, 21]), corrupt, metrics.kl())


def test_a_longer_answer_is_traced_as_hugging_face_hooks_do(model):
    prompt, noise, target = tiny.random_ids(6), Noise(0.3, "prompt"), LONG_ANSWER.target(model, 0, 1)
    drawn = noise.draw(model, torch.ones(6, dtype=torch.bool))[0]
    *_, restored = oracle.trace(tiny.hf_model(), prompt, torch.tensor([*target.forced, *target.ids]), drawn)
    assert_close(mechuq.patch(model, prompt, noise, LONG_ANSWER).restored, restored.sum(-1), atol=1e-3, rtol=0)
    estimate = mechuq.patch(model, prompt, noise, LONG_ANSWER, method="gradient")
    assert estimate.position_effects.shape[-1] == len(estimate.tokens) == len(estimate.ids)


@torch.no_grad()
def test_a_metric_under_edits_is_that_of_transformer_lens(model):
    prompts, metric = [tiny.random_ids(5), tiny.random_ids(7, seed=2)], metrics.logit_difference(5, 6)
    edits = [[Edit.ablate("z", 1, heads=[0], positions=[-1])], [Edit.ablate("mlp_out", 2)]]
    for given, each in ((edits, edits), (edits[0], [edits[0]] * 2), (edits[1][0], [edits[1]] * 2)):
        logits = [
            model.lens.run_with_hooks(ids[None], fwd_hooks=edit.hooks())[0, -1]
            for ids, [edit] in zip(prompts, each, strict=True)
        ]
        expected = torch.stack([one[5] - one[6] for one in logits])
        assert_close(mechuq.measure(model, prompts, metric, given), expected, atol=1e-4, rtol=0)
    assert mechuq.measure(model, prompts, metrics.kl()).abs().max() < 1e-5
    assert mechuq.measure(model, prompts, metrics.kl(), edits).min() > 1e-4


@pytest.mark.parametrize(
    ("edits", "message"),
    [([[], [], []], "each of the 2"), ([Edit.ablate("z", 1, positions=[9])], "9"), (["z"], "edits")],
)
def test_edits_that_fit_no_prompt_are_refused(model, edits, message):
    with pytest.raises(MechuqError, match=message):
        mechuq.measure(model, [START, END], metrics.entropy(), edits)


@torch.no_grad()
def test_a_result_hands_over_the_cache_of_its_pass(model):
    found = mechuq.patch(model, *PAIRS, metrics.kl(), layers=0)
    with model.edited([Edit.ablate("mlp_out", 1)]):
        cache, states = found.cache(model, 1), model.states(PAIRS[0][1].prompt)
    assert_close(cache["resid_post", model.n_layers - 1], states, atol=1e-4, rtol=1e-4)
    traced = mechuq.trace(model, "Who?", answer="a")
    [pattern] = traced.cache(model, names_filter="blocks.0.attn.hook_pattern").values()
    assert pattern.shape[-1] == len(traced.ids)
    with pytest.raises(MechuqError, match="prompt 3"):
        found.cache(model, 3)


@pytest.mark.parametrize("call", ["patch", "circuit", "direct_effects", "trace", "explain", "sample_layers"])
def test_a_cache_holds_the_answer_too_and_edits_count_back_from_the_prompt(model, tmp_path, call):
    prompt = PAIRS[0][0].prompt
    if call in ("patch", "circuit"):
        getattr(mechuq, call)(model, prompt, prompt.flip(0), LONG_ANSWER).save(tmp_path / "found")
        found, length = getattr(mechuq, call.capitalize()).load(tmp_path / "found"), len(prompt)
    elif call == "direct_effects":
        found, length = mechuq.direct_effects(model, prompt, LONG_ANSWER), len(prompt)
    else:
        found = getattr(mechuq, call)(model, [{"role": "user", "content": "Who"}], answer="xq")
        length = len(found.prompt_tokens if call == "trace" else found.prompt)
    with model.edited([Edit.ablate("mlp_out", 1, positions=[-1])]):
        [outputs] = found.cache(model)["mlp_out", 1]
    assert len(outputs) > length and (~outputs.any(-1)).nonzero().tolist() == [[length - 1]]


@pytest.mark.parametrize(
    "text",
    [
        ',clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n8," a, b"," c, d",e,5,6\n9,f,g,h,7,8\n',
        "My pairs\n\nClean;Corrupted;Correct Idx;Incorrect Idx\r\n a, b; c, d;5;6\r\n;;;\r\nf;g;7.0;8\r\n",
        'clean\tcorrupted\tanswers_idx\tcorrupted_answers_idx\n a, b\t c, d\t[5]\t[6]\nf\tg\t[7]\t"[8]"\n',
        'clean, corrupted, correct_idx, incorrect_idx\n" a, b", " c, d", 5, 6\nf, g, 7, 8\n',
    ],
)
def test_a_table_of_pairs_is_read_however_it_was_saved(model, tmp_path, text):
    (path := tmp_path / "pairs.csv").write_text(text)
    clean, corrupt, metric = mechuq.read_pairs(path)
    assert (clean, corrupt) == ([" a, b", "f"], [" c, d", "g"])
    assert_close(*(mechuq.measure(model, clean, one) for one in (metric, metrics.logit_difference([5, 7], [6, 8]))))


def test_a_table_s_answers_choose_its_metric():
    table = pd.DataFrame({"clean": ["a"], "corrupted": ["b"], "hard": ["c"], "correct_idx": [77], "year": [1977]})
    assert mechuq.read_pairs(table).metric.reads_clean
    named = mechuq.read_pairs(table, {"corrupt": "hard", "right": "year"})
    assert (named.corrupt, named.metric.name, named.metric.tokens) == (["c"], "Log-probability", (["1977"],))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"clean": "a"}, "the corrupt one"),
        ({"clean": "a", "corrupt": "b", "corrupted": "c"}, "could be in"),
        ({"clean": "a", "corrupt": ""}, "Pair 1 has nothing"),
        ({"clean": "a", "corrupt": "b", "incorrect_idx": 1}, "the right one"),
        ({"clean": "a", "corrupt": "b", "correct_idx": "Ann", "incorrect_idx": 1}, "for token ids"),
    ],
)
def test_a_table_that_lacks_something_is_refused(row, message):
    with pytest.raises(MechuqError, match=message):
        mechuq.read_pairs([row])
