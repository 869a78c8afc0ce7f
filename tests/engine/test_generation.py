import sys
from itertools import count, takewhile
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import mechuq
from mechuq import Decoding
from mechuq.engine import Generation, Record, greedy, prefill, read
from mechuq.engine.generation import greedy_generation
from mechuq.engine.samplers import Greedy
from mechuq.model.decoding import Draft
from mechuq.model.prompts import Prompt, Prompter
from tests import tiny

PROMPT = tiny.random_ids(9)
FREE = Decoding(12, multiline=True)


def answers_to(model, prompts, decoding=FREE):
    return [answer for answer, _ in greedy(model, prefill(model, [Prompt(ids) for ids in prompts]), decoding)]


def hugging_face_answer(source, ids, stops, count, **options):
    written = source.generate(ids[None], do_sample=False, max_new_tokens=count, eos_token_id=list(stops), **options)
    return [token for token in written[0, len(ids) :].tolist() if token not in stops]


def test_the_checkpoints_stop_ids_and_repetition_penalty_are_kept(tmp_path):
    source = tiny.hf_model("gpt2")
    source.generation_config.repetition_penalty = 1.8
    free = hugging_face_answer(source, PROMPT, [1], 12)
    assert free != hugging_face_answer(source, PROMPT, [1], 12, repetition_penalty=1.0)
    source.generation_config.eos_token_id = [1, free[-2]]
    tiny.save(tmp_path, "gpt2")
    source.save_pretrained(tmp_path)
    model = mechuq.load(tmp_path)
    [answer] = answers_to(model, [PROMPT])
    assert answer.ids.tolist() == free[: free.index(free[-2])] and not answer.truncated


@pytest.mark.parametrize("name", [*tiny.MODELS, *tiny.FURTHER])
def test_prompts_of_any_length_answer_in_a_batch_as_in_hugging_face(model_of, name, monkeypatch):
    model, source = model_of(name), tiny.hf_model(name)
    assert model.stop_ids
    monkeypatch.setattr(type(model), "generation_config", SimpleNamespace(repetition_penalty=1.3))
    shapes = ((5, 3), (5, 40), (0, 1), (7, 12))
    prompts = [torch.cat([PROMPT[:common], tiny.random_ids(own, seed=own)]) for common, own in shapes]
    free = [hugging_face_answer(source, ids, [1], 12, repetition_penalty=1.3) for ids in prompts]
    monkeypatch.setattr(model, "stop_ids", frozenset({1, free[0][2], free[1][6]}))
    expected = [hugging_face_answer(source, ids, model.stop_ids, 12, repetition_penalty=1.3) for ids in prompts]
    assert len({len(answer) for answer in expected}) > 1
    answers = answers_to(model, prompts)
    assert [answer.text for answer in answers] == [model.text.decode(ids).strip() for ids in expected]


def test_a_prompt_near_the_window_does_not_cut_the_others_of_its_batch(model):
    answers = answers_to(model, [tiny.random_ids(model.window - 2), PROMPT])
    assert [(len(answer.ids), answer.truncated) for answer in answers] == [(2, True), (12, True)]


def scripted(model, scripts, decoding, steps_per_wait=1):
    """Generate given token ids, a script for each row. A row that runs past its end repeats its first token."""
    steps = count()

    def choose(rows, logits):
        step = next(steps)
        return torch.tensor([scripts[row][step if step < len(scripts[row]) else 0] for row in rows])

    starts = prefill(model, [Prompt(PROMPT)] * len(scripts))
    generation = Generation(model, starts, decoding, choose, Record(range(tiny.N_LAYERS)))
    list(generation.steps(steps_per_wait))
    return generation.rows


@pytest.mark.parametrize("steps_per_wait", [1, 4])
@pytest.mark.parametrize("name", ["llama", "gpt2", *["llama-hooked"] * tiny.LENS_3])
def test_rows_that_stop_at_different_steps_are_as_if_alone(model_of, name, steps_per_wait):
    model, source = model_of(name), tiny.hf_model(name)
    scripts = [[*model.text.encode(text)[0], 1] for text in ("abc", "z", "uvwxyz", "pq")]
    for script, row in zip(scripts, scripted(model, scripts, FREE, steps_per_wait), strict=True):
        output = source(torch.cat([PROMPT, torch.tensor(script)])[None], output_hidden_states=True)
        own, clean = torch.distributions.Categorical(logits=output.logits[0, 8:-1]), row.reading(len(script) - 1)
        assert row.draft.answer().ids.tolist() == script[:-1]
        assert_close(torch.tensor(row.draft.log_probs), own.log_prob(torch.tensor(script)), atol=1e-3, rtol=0)
        assert_close(clean.entropy, own.entropy()[:-1], atol=1e-3, rtol=0)
        assert_close(clean.states[:, 1], output.hidden_states[2][0, 8:-1], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("written", "decoding", "text", "truncated"),
    [
        ("xy\nz<|end|>", Decoding(), "xy", False),
        ("xy\nz<|end|>", Decoding(multiline=True), "xy\nz", False),
        ("xyz<|end|>", Decoding(2), "xy", True),
        ("<|end|>", Decoding(), "", False),
        (" \t<|end|>", Decoding(), "", False),
    ],
)
def test_where_an_answer_ends(model, written, decoding, text, truncated):
    answer = scripted(model, [model.text.encode(written)[0]], decoding)[0].draft.answer()
    assert (answer.text, answer.ids.tolist(), answer.truncated) == (text, model.text.encode(text)[0], truncated)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_reading_given_answers_equals_hugging_face(model_of, name):
    model, prompts = model_of(name), [PROMPT, PROMPT[:4], tiny.random_ids(20, seed=2)]
    answers = [tiny.random_ids(length, seed=1) for length in (4, 0, 1)]
    readings = read(model, prefill(model, [Prompt(ids) for ids in prompts]), answers)
    for ids, answer, reading in zip(prompts, answers, readings, strict=True):
        output = tiny.hf_model(name)(torch.cat([ids, answer])[None], output_hidden_states=True)
        every = output.logits[0, len(ids) - 1 : -1].log_softmax(-1)
        assert_close(reading.log_probs, every[range(len(answer)), answer], atol=1e-3, rtol=0)
        assert_close(reading.entropy, -(every.exp() * every).sum(-1), atol=1e-3, rtol=0)
        assert_close(reading.states[:, 1], output.hidden_states[2][0, len(ids) - 1 :], atol=1e-3, rtol=0)


@pytest.mark.hub
def test_a_real_model_answers_as_in_hugging_face():
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = mechuq.load(name, "cpu")
    prompter, example = Prompter(model.text), mechuq.Example("", "What is the capital of France?")
    ids = model.tokenizer.apply_chat_template(prompter.messages(example), add_generation_prompt=True)["input_ids"]
    assert prompter.prompt(example).ids.tolist() == ids and model.is_fast
    source = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = hugging_face_answer(source, torch.tensor(ids), model.stop_ids, 12)
    found = mechuq.sample_layers(model, example.question, decoding=FREE)
    assert found.answer == model.text.decode(expected).strip() and "Paris" in found.answer


@pytest.mark.parametrize(
    ("written", "text", "scored"),
    [
        ("a\nb</think>\n\nParis\nmore", "Paris", "a\nb</think>\n\nParis"),
        ("No need\nto think<|end|>more", "No need\nto think", "No need\nto think"),
        ("Cut\noff", "", ""),
    ],
)
def test_the_answer_follows_the_reasoning(model, written, text, scored):
    draft = Draft(model.text, model.stop_ids, mechuq.Decoding(answer_after="</think>"))
    for token in takewhile(lambda token: not draft.ended, model.tokenizer.encode(written)):
        draft.add(token, 0.0)
    answer = draft.answer()
    assert (answer.text, model.text.decode(answer.ids.tolist()), answer.truncated) == (text, scored, not text)


def test_a_pass_between_two_steps_leaves_the_answer_its_room(model):
    [start] = prefill(model, [Prompt(PROMPT)], room=FREE.max_new_tokens)
    generation = greedy_generation(model, [start], FREE)
    for _ in generation.steps():
        model.advance(torch.cat([PROMPT, PROMPT[:2]]), past=start.past)
    assert generation.rows[0].draft.ids == answers_to(model, [PROMPT])[0].ids.tolist()


def test_under_a_users_hook_the_clean_pass_is_one_plain_pass(model):
    def steer_last(resid, hook):
        return torch.cat([resid[:, :-1], resid[:, -1:] + 1], dim=1)

    with model.lens.hooks(fwd_hooks=[("blocks.1.hook_resid_post", steer_last)]), torch.no_grad():
        starts = prefill(model, [Prompt(PROMPT)])
        [(answer, generated)] = greedy(model, starts, FREE)
        [given] = read(model, starts, [answer.ids])
        logits = model.lens(torch.cat([PROMPT, answer.ids])[None])[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(answer.ids)), answer.ids]
    assert len(expected) > 1
    assert_close(generated.log_probs, expected, atol=1e-4, rtol=0)
    assert_close(given.log_probs, expected, atol=1e-4, rtol=0)


def python_calls(work):
    calls = count()
    sys.setprofile(lambda frame, event, argument: next(calls) if event == "call" else None)
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls)


def test_a_step_takes_no_python_call_for_each_row(model):
    def calls(rows):
        starts = prefill(model, [Prompt(torch.cat([PROMPT, tiny.random_ids(3, seed)])) for seed in range(rows)])
        steps = Generation(model, starts, FREE, Greedy(), Record([0])).steps(steps_per_wait=4)
        next(steps)
        return python_calls(lambda: next(steps))

    assert calls(256) < calls(8) + 200


def test_an_edit_between_two_steps_acts_from_then_on(model):
    def states(fast):
        model.fast = fast
        generation = greedy_generation(model, prefill(model, [Prompt(PROMPT), Prompt(PROMPT[:4])]), FREE)
        steps = generation.steps()
        next(steps)
        with model.edited([mechuq.Edit("mlp_out", [1], "scale", value=0.0)], generating=True):
            next(steps)
        next(steps)
        return [row.reading(3).states for row in generation.rows]

    assert_close(states(fast=False), states(fast=True), atol=1e-3, rtol=0)
