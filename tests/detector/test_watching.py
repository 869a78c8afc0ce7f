"""`watch` gives the risks that `score` gives, and leaves the model and its tokens alone."""

import threading
from collections import defaultdict
from dataclasses import replace
from functools import cache

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, CompileConfig, GenerationConfig, TextIteratorStreamer

import mechuq
from mechuq import Decoding, MechuqError
from mechuq.engine import reading
from mechuq.evaluation.heldout import Calibration
from tests import tiny

METHODS = ["sequence_probability", "token_entropy", "linear_probe", "flue", "flue_tuned", "rauq", "combined"]
EXAMPLES = [mechuq.Example(f"e{i}", f"Q{i}?", None, [f"r{i}"]) for i in range(13)]
QUESTIONS = ["Who?", "What is the capital of the country?", "Why not?"]
STEPS = 6


@pytest.fixture(scope="module")
def detector_of(model_of, fit, tmp_path_factory):
    @cache
    def fitted(method, model=None):
        settings = {method: {"layers": "2-3", "calibration_examples": 1}} if method.startswith("flue") else {}
        options = {"settings": settings, "shots": 1, "decoding": Decoding(3)}
        run = mechuq.run(model or model_of("llama"), EXAMPLES, tmp_path_factory.mktemp("run"), [method], **options)
        detector = fit(mechuq.add_label(run, "odd", {key: row % 2 for row, key in enumerate(run.table["id"])}), method)
        # Random labels give a calibration so flat that it would hide a wrong score.
        return replace(detector, scorer=replace(detector.scorer, calibration=Calibration(0.1, 0.0)))

    return fitted


@pytest.fixture(scope="module")
def tokenizer():
    found = tiny.tokenizer()
    found.pad_token, found.padding_side = "<|start|>", "left"
    return found


@pytest.fixture(scope="module")
def plain(folder_of):
    return AutoModelForCausalLM.from_pretrained(folder_of("llama"))


@pytest.fixture(scope="module")
def batch(detector_of, tokenizer):
    prompts = [detector_of("linear_probe").prompt(tokenizer, question) for question in QUESTIONS]
    return tokenizer.pad({"input_ids": prompts}, return_tensors="pt")


def generate(plain, batch, **options):
    torch.manual_seed(0)
    return plain.generate(**batch, **{"max_new_tokens": STEPS, "pad_token_id": 2} | options)


def stopping_early(plain, batch, **options):
    """Options with which the first row stops after two tokens, and another is cut off."""
    return options | {"eos_token_id": generate(plain, batch, **options)[0, 2 - STEPS].item()}


def assert_as_score(detector, model, batch, written, verdicts, stop=None):
    answers = [row[: row.index(stop)] if stop in row else row for row in written[:, -STEPS:].tolist()]
    expected = detector.score(model, batch, answer=answers)
    assert [verdict.tokens for verdict in verdicts] == [verdict.tokens for verdict in expected]
    assert len({verdict.risk for verdict in expected}) > 1
    for found, wanted in zip(verdicts, expected, strict=True):
        assert found.risk == pytest.approx(wanted.risk, abs=2e-5)


@pytest.mark.parametrize("method", METHODS)
def test_a_padded_sampled_batch_gets_the_risks_of_score(detector_of, model, plain, tokenizer, batch, method):
    options = stopping_early(plain, batch, do_sample=True, temperature=2.0)
    unwatched, before, detector = generate(plain, batch, **options), tiny.snapshot(plain), detector_of(method)
    with detector.watch(plain, tokenizer) as seen:
        written = generate(plain, batch, **options)
    assert torch.equal(written, unwatched)
    assert tiny.snapshot(plain) == before
    verdicts = seen.verdicts(written)
    assert len(verdicts[0].tokens) == 2
    assert max(len(verdict.tokens) for verdict in verdicts) == STEPS
    assert_as_score(detector, model, batch, written, verdicts, options["eos_token_id"])


def test_the_prompt_is_not_read_again(detector_of, plain, tokenizer, batch, monkeypatch):
    watch = detector_of("combined").watch(plain, tokenizer)
    monkeypatch.setattr(reading, "forward", None)
    with watch as seen:
        generate(plain, batch)
    assert len(seen.verdicts()) == 3


@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 9}]
)
def test_other_ways_to_cache(detector_of, model, plain, tokenizer, batch, options):
    with detector_of("combined").watch(plain, tokenizer) as seen:
        written = generate(plain, batch, **options)
    assert_as_score(detector_of("combined"), model, batch, written, seen.verdicts(written))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_an_adapter_and_a_sliding_window(detector_of, tokenizer, batch, architecture):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(tiny.hf_model(architecture), config).eval()
    model = mechuq.Model(adapted, tokenizer)
    with detector_of("combined", model).watch(adapted, tokenizer) as seen:
        written = generate(adapted, batch, eos_token_id=[])
    assert_as_score(detector_of("combined", model), model, batch, written, seen.verdicts(written))


def test_several_calls_and_several_answers_to_a_prompt(detector_of, model, plain, tokenizer, batch):
    detector, first = detector_of("sequence_probability"), batch["input_ids"][1:2]
    with detector.watch(plain, tokenizer) as seen:
        greedy = plain.generate(first, max_new_tokens=3, return_dict_in_generate=True)
        sampled = generate(plain, batch, do_sample=True, num_return_sequences=2)
    assert seen.verdicts(greedy)[0].risk == pytest.approx(detector.score(model, QUESTIONS[1]).risk, abs=1e-5)
    assert greedy.past_key_values.get_seq_length() == greedy.sequences.shape[1] - 1
    twice = {name: values.repeat_interleave(2, 0) for name, values in batch.items()}
    assert_as_score(detector, model, twice, sampled, seen.verdicts(sampled[:, -STEPS:]))
    with pytest.raises(MechuqError, match="not what a watched call"):
        seen.verdicts(sampled[:1])


@pytest.mark.parametrize("method", ["flue", "combined"])
def test_it_reports_while_the_tokens_come(detector_of, model, plain, tokenizer, batch, method):
    detector, steps, passes = detector_of(method), defaultdict(list), []
    options = stopping_early(plain, batch, do_sample=True)
    options["logits_processor"] = [lambda ids, logits: passes.append(1) or logits]
    with detector.watch(plain, tokenizer, on_token=lambda row, *step: steps[row].append((*step, len(passes)))) as seen:
        written = generate(plain, batch, **options)
    assert torch.equal(written, generate(plain, batch, **options))
    for row, verdict in enumerate(seen.verdicts(written)):
        tokens, risks, when = zip(*steps[row], strict=True)
        assert "".join(tokens) == "".join(verdict.tokens)
        assert when == tuple(min(count + 2, STEPS) for count in range(len(verdict.tokens)))
        assert risks[-1] == pytest.approx(verdict.risk, abs=1e-5)
        assert risks[0] == pytest.approx(
            detector.score(model, QUESTIONS[row], answer=written[row, -STEPS : 1 - STEPS]).risk, abs=1e-5
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"generation_config": GenerationConfig(num_beams=2)}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "prompt lookup"),
        ({"guidance_scale": 2.0}, "guidance"),
        ({"attention_mask": torch.tensor([[1, 1, 0]])}, "right padding"),
    ],
)
def test_what_it_cannot_follow_is_refused_by_name(detector_of, plain, tokenizer, options, message):
    before = tiny.snapshot(plain)
    with pytest.raises(MechuqError, match=message), detector_of("linear_probe").watch(plain, tokenizer):
        plain.generate(torch.tensor([[5, 6, 7]]), **options)
    assert tiny.snapshot(plain) == before


def test_an_exception_in_generate_leaves_the_model_as_it_was(detector_of, plain, tokenizer, batch):
    before = tiny.snapshot(plain)
    with pytest.raises(ZeroDivisionError), detector_of("linear_probe").watch(plain, tokenizer) as seen:
        generate(plain, batch, logits_processor=[lambda ids, logits: 1 / 0])
    assert tiny.snapshot(plain) == before
    with pytest.raises(MechuqError, match="generate failed"):
        seen.verdicts()


def test_other_methods_and_models_are_refused(detector_of, model, plain, tokenizer):
    with pytest.raises(MechuqError, match=r"dud_gradient .* cannot watch"):
        detector_of("dud_gradient").watch(plain, tokenizer)
    with pytest.raises(MechuqError, match="was fitted for"):
        detector_of("linear_probe").watch(tiny.hf_model(seed=1), tokenizer)
    with pytest.raises(MechuqError, match="not a Model"):
        detector_of("linear_probe").watch(model)


def test_verdicts_wait_for_a_generate_in_another_thread(detector_of, model, plain, tokenizer, batch):
    detector, streamer = detector_of("linear_probe"), TextIteratorStreamer(tokenizer)
    with detector.watch(plain, tokenizer) as seen:
        generate(plain, batch)
        options = {"inputs": batch["input_ids"][1:2], "max_new_tokens": 3, "streamer": streamer}
        threading.Thread(target=plain.generate, kwargs=options).start()
        list(streamer)
        [verdict] = seen.verdicts()
    assert verdict.risk == pytest.approx(detector.score(model, QUESTIONS[1]).risk, abs=1e-5)
    assert len(seen.all_verdicts()) == 4


def test_watches_may_overlap_and_a_thread_sees_its_own_calls(detector_of, plain, tokenizer, batch):
    before = tiny.snapshot(plain)
    first, second, third = (detector_of(name).watch(plain, tokenizer) for name in METHODS[:3])

    def request():
        with third:
            generate(plain, batch)

    first.__enter__()
    with second:
        generate(plain, batch)
        first.__exit__()
        (thread := threading.Thread(target=request)).start()
        thread.join()
        generate(plain, batch)
    assert [len(watch.all_verdicts()) for watch in (first, second, third)] == [3, 6, 3]
    assert tiny.snapshot(plain) == before


def test_a_row_that_a_criterion_ends_keeps_an_ordinary_token_that_also_pads(detector_of, plain, tokenizer, batch):
    pad = generate(plain, batch)[0, -STEPS].item()
    width = batch["input_ids"].shape[1]
    criteria = [lambda ids, scores, **others: ids.shape[1] - width >= torch.tensor([3, 4, 4])]
    with detector_of("linear_probe").watch(plain, tokenizer) as seen:
        generate(plain, batch, pad_token_id=pad, stopping_criteria=criteria)
    assert [len(verdict.tokens) for verdict in seen.verdicts()] == [3, 4, 4]
    assert not any("cut off" in warning for verdict in seen.verdicts() for warning in verdict.warnings)


def test_a_failure_in_scoring_does_not_cost_the_tokens(detector_of, plain, tokenizer, batch, monkeypatch):
    detector, risks = detector_of("linear_probe"), []
    monkeypatch.setattr(detector, "_risk", lambda applied: 1 / 0)
    watch = detector.watch(plain, tokenizer, on_token=lambda row, token, risk: risks.append(risk))
    with pytest.warns(UserWarning, match="NaN"), watch as seen:
        written = generate(plain, batch)
    assert torch.equal(written, generate(plain, batch)) and torch.tensor(risks).isnan().all()
    with pytest.raises(ZeroDivisionError):
        seen.verdicts(written)


def test_compiled_steps_would_skip_the_hooks(detector_of, model, tokenizer, batch, monkeypatch):
    plain, detector, compiling = tiny.hf_model(), detector_of("linear_probe"), CompileConfig(backend="eager")
    compiling._compile_all_devices = True
    monkeypatch.setattr(type(plain), "get_compiled_call", None)
    with detector.watch(plain, tokenizer):
        generate(plain, batch, cache_implementation="static", compile_config=compiling)
    plain.forward = torch.compile(plain.forward, backend="eager")
    with pytest.raises(MechuqError, match="compiled"):
        detector.watch(plain, tokenizer)
    twin = mechuq.Model(plain, tokenizer)
    assert detector.score(twin, "Who?").risk == pytest.approx(detector.score(model, "Who?").risk, abs=1e-5)
