from itertools import takewhile

import pytest
import torch
from torch.testing import assert_close

import mechuq
from mechuq import Decoding
from mechuq.model import Prompter, generation
from mechuq.text.stopping import Draft
from tests import tiny

PROMPT = tiny.random_ids(9)
FREE = Decoding(12, multiline=True)


def hugging_face_answer(source, ids, stops, count, **options):
    written = source.generate(ids[None], do_sample=False, max_new_tokens=count, eos_token_id=list(stops), **options)
    return [token for token in written[0, len(ids) :].tolist() if token not in stops]


@pytest.mark.parametrize("name", tiny.MODELS)
def test_greedy_answers_equal_hugging_faces(model_of, name):
    model = model_of(name)
    answer = generation.greedy(model, generation.prefill(model, PROMPT), FREE)
    assert answer.ids.tolist() == hugging_face_answer(tiny.hf_model(name), PROMPT, model.stop_ids, 12)


def test_the_checkpoints_stop_ids_and_repetition_penalty_are_kept(tmp_path):
    source = tiny.hf_model("gpt2")
    source.generation_config.repetition_penalty = 1.8
    free = hugging_face_answer(source, PROMPT, [1], 12)
    assert free != hugging_face_answer(source, PROMPT, [1], 12, repetition_penalty=1.0)
    source.generation_config.eos_token_id = [1, free[-2]]
    tiny.save(tmp_path, "gpt2")
    source.save_pretrained(tmp_path)
    model = mechuq.load(tmp_path)
    answer = generation.greedy(model, generation.prefill(model, PROMPT), FREE)
    assert answer.ids.tolist() == free[: free.index(free[-2])] and not answer.truncated


@pytest.mark.parametrize("common", [0, 5])
@pytest.mark.parametrize("name", ["llama", "qwen3", "mistral", "gpt2"])
def test_prompts_of_any_length_answer_in_a_batch_as_if_alone(model_of, name, common, monkeypatch):
    model, source = model_of(name), tiny.hf_model(name)
    monkeypatch.setattr(model.generation_config, "repetition_penalty", 1.3)
    prompts = [torch.cat([PROMPT[:common], tiny.random_ids(length, seed=length)]) for length in (3, 40, 1, 12)]
    free = [hugging_face_answer(source, ids, [1], 12, repetition_penalty=1.3) for ids in prompts]
    monkeypatch.setattr(model, "stop_ids", frozenset({1, free[0][2], free[1][6]}))
    expected = [hugging_face_answer(source, ids, model.stop_ids, 12, repetition_penalty=1.3) for ids in prompts]
    assert len({len(answer) for answer in expected}) > 1
    answers = generation.greedy_batch(model, [generation.prefill(model, ids) for ids in prompts], FREE)
    assert [answer.text for answer in answers] == [model.text.decode(ids).strip() for ids in expected]


def test_a_prompt_near_the_window_does_not_cut_the_others_of_its_batch(model):
    starts = [generation.prefill(model, ids) for ids in (tiny.random_ids(model.window - 2), PROMPT)]
    assert [len(answer.ids) for answer in generation.greedy_batch(model, starts, FREE)] == [2, 12]


def scripted(model, scripts, decoding):
    """Write given token ids, a script for each row."""
    step, rows = iter(range(100)), list(range(len(scripts)))

    def choose(ids, logits):
        index = next(step)
        return torch.tensor([scripts[row][index] for row in rows])

    def follow(active):
        rows[:] = active

    return generation.write(model, generation.prefill(model, PROMPT), decoding, choose, len(scripts), after_pass=follow)


@pytest.mark.parametrize("name", ["llama", "gpt2", *["llama-hooked"] * tiny.LENS_3])
def test_rows_that_stop_at_different_steps_are_as_if_alone(model_of, name):
    model, source = model_of(name), tiny.hf_model(name)
    scripts = [[*model.text.encode(text)[0], 1] for text in ("abc", "z", "uvwxyz", "pq")]
    for script, (answer, log_probs) in zip(scripts, scripted(model, scripts, FREE), strict=True):
        logits = source(torch.cat([PROMPT, torch.tensor(script)])[None]).logits[0, 8:-1]
        assert answer.ids.tolist() == script[:-1]
        assert_close(log_probs, logits.log_softmax(-1)[range(len(script)), script], atol=1e-3, rtol=0)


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
    [(answer, _)] = scripted(model, [model.text.encode(written)[0]], decoding)
    assert (answer.text, answer.ids.tolist(), answer.truncated) == (text, model.text.encode(text)[0], truncated)


def test_an_answer_is_cut_at_the_window(model):
    start = generation.prefill(model, tiny.random_ids(model.window - 2))
    answer = generation.greedy(model, start, FREE)
    assert len(answer.ids) == 2 and answer.truncated


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_reading_equals_hugging_face(model_of, name):
    model, answer = model_of(name), tiny.random_ids(4, seed=1)
    reading = generation.read(model, PROMPT, answer, generation.prefill(model, PROMPT).past)
    output = tiny.hf_model(name)(torch.cat([PROMPT, answer])[None], output_hidden_states=True)
    own = torch.distributions.Categorical(logits=output.logits[0, 8:-1])
    assert_close(reading.log_probs, own.log_prob(answer), atol=1e-3, rtol=0)
    assert_close(reading.entropy, own.entropy(), atol=1e-3, rtol=0)
    assert_close(reading.states[:, 1], output.hidden_states[2][0, 8:], atol=1e-3, rtol=0)


@pytest.mark.hub
def test_a_real_model_answers_as_in_hugging_face():
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = mechuq.load(name, "cpu")
    prompter, example = Prompter(model.text), mechuq.Example("", "What is the capital of France?")
    ids = model.tokenizer.apply_chat_template(prompter.messages(example), add_generation_prompt=True)["input_ids"]
    assert prompter.prompt(example).ids.tolist() == ids and model.fused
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
