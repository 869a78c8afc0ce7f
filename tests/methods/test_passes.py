"""The baselines' own passes through the model, against Hugging Face."""

import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close

from mechuq import Decoding, Example
from mechuq.engine import PrefixCache, prefill
from mechuq.engine.generation import draw_samples
from mechuq.hooks.mixing import ensemble_measures
from mechuq.methods import asking, attention
from mechuq.methods.ablation import Dropped, dropout_measures
from mechuq.model.prompts import Prompt, Prompter
from tests import oracle, tiny

PROMPT, ANSWER = tiny.random_ids(10), tiny.random_ids(3, seed=1)
WHOLE = torch.cat([PROMPT, ANSWER])


def start_of(model, ids=PROMPT):
    return prefill(model, [Prompt(ids)])[0]


def test_samples_carry_their_own_log_probabilities_and_middle_state(model):
    start, decoding = start_of(model), Decoding(4, multiline=True)
    [samples] = draw_samples(model, [start], decoding, [0])
    assert len({sample.text for sample in samples}) > 5
    _, in_a_batch = draw_samples(model, [start_of(model, WHOLE), start], decoding, [1, 0])
    assert [sample.text for sample in in_a_batch] == [sample.text for sample in samples]
    for sample in filter(lambda sample: sample.text, samples):
        output = tiny.hf_model()(torch.cat([PROMPT, sample.ids])[None], output_hidden_states=True)
        expected = output.logits[0, 9:-1].log_softmax(-1)[range(len(sample.ids)), sample.ids]
        assert_close(sample.log_probs, expected, atol=1e-3, rtol=0)
        assert_close(sample.state, output.hidden_states[2][0, -1], atol=1e-3, rtol=0)


def test_samples_follow_the_models_distribution(model):
    [samples] = draw_samples(model, [start_of(model)], Decoding(1), [0], count=2000)
    likeliest, _ = tiny.hf_model()(PROMPT[None]).logits[0, -1].double().softmax(-1).detach().topk(5)
    counts = [sum(abs(sample.log_probs[0].exp() - chance) < 1e-5 for sample in samples) for chance in likeliest]
    assert chisquare([*counts, 2000 - sum(counts)], [*(2000 * likeliest), 2000 * (1 - likeliest.sum())]).pvalue > 0.001


@pytest.mark.parametrize("name", tiny.MODELS)
def test_attention_in_blocks_after_a_prefix_equals_one_eager_pass(model_of, name, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", 2)
    model = model_of(name)
    [(own, before)] = attention.attention_stats(model, [attention.Unread(WHOLE[:6])], keep=True)
    [(own, before)] = attention.attention_stats(model, [attention.Unread(WHOLE, 3, own.after(before))])
    found = own.after(before)
    output = tiny.hf_model(name)(WHOLE[None], output_attentions=True, output_hidden_states=True)
    patterns = torch.cat(output.attentions)
    assert_close(found.self_attention, patterns.diagonal(0, -2, -1).log().sum(1), atol=1e-3, rtol=0)
    assert_close(found.last_attention, patterns[:, :, -3:].mean(1), atol=1e-4, rtol=0)
    assert_close(found.states[:-1], torch.cat(output.hidden_states[:-1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("first", [0, 4, 9])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@torch.no_grad()
def test_dropout_equals_hugging_face_hooks_with_the_same_masks(model_of, name, first):
    model, source, generator = model_of(name), tiny.hf_model(name), torch.Generator().manual_seed(5)

    def drop(module, inputs, output):
        kept = torch.rand(4, 12 - first, tiny.D_MODEL, generator=generator) >= 0.2
        (output[0] if isinstance(output, tuple) else output)[:, first:] *= kept / 0.8

    for layer in oracle.modules(source):
        for module in layer:
            module.register_forward_hook(drop)
    log_probs = source(WHOLE[:-1].repeat(4, 1)).logits[:, 9:].log_softmax(-1)
    expected = torch.stack([ensemble_measures(log_probs[:, index], token) for index, token in enumerate(ANSWER)])
    [found] = dropout_measures(model, [Dropped(start_of(model), ANSWER, first, seed=5)], 0.2, 4)
    assert_close(found, expected, atol=1e-3, rtol=0)


def test_p_true_is_the_probability_of_a_after_the_worked_examples(model):
    worked = [
        asking.Candidate("Sky?", ["red"], "blue", correct=True),
        asking.Candidate("Sun?", [], "cold", correct=False),
    ]
    asked = asking.Candidate("Who?", ["Ann", "Bo"], "Cy")
    text = "<s>" + "".join(
        f"<|start|>user\n{candidate}<|end|>\n<|start|>assistant\nThe candidate is: {end}"
        for candidate, end in zip([*worked, asked], ["A<|end|>\n", "B<|end|>\n", "A"], strict=True)
    )
    ids, count = torch.tensor(model.tokenizer.encode(text)), len(model.tokenizer.encode(" A"))
    log_probs = tiny.hf_model()(ids[None]).logits[0, -count - 1 : -1].log_softmax(-1)[range(count), ids[-count:]]
    verdict = asking.verdict_on(model, Prompter(model.text), worked, asked)
    [found] = asking.chances_of_true(model, PrefixCache(model), [verdict])
    assert found == pytest.approx(log_probs.sum().exp().item(), rel=1e-3)
    assert "Ann\nBo\nCy\nCandidate answer: Cy" in str(asked)


def test_the_stated_confidence_is_a_greedy_reply_about_the_given_answer(model):
    prompter, example = Prompter(model.text), Example("", "Who?")
    start = start_of(model, prompter.prompt(example).ids)
    [reply] = asking.replies(model, [start], [asking.how_sure(model, prompter, example, "Ann")])
    asked = f"Ann<|end|>\n<|start|>user\n{asking.HOW_SURE}<|end|>\n<|start|>assistant\n{asking.CONFIDENCE}"
    ids = torch.cat([start.ids, torch.tensor(model.tokenizer.encode(asked))])[None]
    written = tiny.hf_model().generate(ids, do_sample=False, max_new_tokens=6)[0, ids.shape[1] :]
    assert reply == model.text.decode(written.tolist()).partition("\n")[0].strip()
