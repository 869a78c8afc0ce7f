from functools import cache, partial

import numpy as np
import pytest
import torch

import mechuq
from mechuq import Decoding, Detector, MechuqError
from mechuq.detector import applying
from mechuq.methods.config import configure
from tests import tiny
from tests.synthetic import MARKUP

STREAMING = ["perplexity", "token_entropy", "flue", "flue_mean", "linear_probe", "llm_check", "live"]
METHODS = [*STREAMING[:-1], "live=fused", "loud=dud", "dud_gradient", "ln_entropy", "p_true", "fused"]
EXAMPLES = [mechuq.Example(f"e{i}", f"Q{i}?", f"Passage {i}.", [f"r{i}"]) for i in range(13)]


@pytest.fixture(scope="module")
def run(model_of, tmp_path_factory):
    flue = {"layers": "2-3", "calibration_examples": 2}
    settings = {"loud": {"noise": 0.3}, "flue": flue, "flue_mean": flue, "live": {"parts": ["linear_probe", "flue"]}}
    options = {"settings": settings, "shots": 1, "progress": False}
    made = mechuq.run(
        model_of("llama"), EXAMPLES, tmp_path_factory.mktemp("run"), METHODS, decoding=Decoding(4), **options
    )
    return mechuq.add_label(made, "odd", {key: index % 2 for index, key in enumerate(made.table["id"])})


@pytest.fixture(scope="module")
def detector_of(run, fit, tmp_path_factory):
    @cache
    def saved(method):
        fit(run, method).save(folder := tmp_path_factory.mktemp("detector"))
        return Detector.load(folder)

    return saved


def features(detector, model, example):
    found = detector._applier.apply(model, example.question, example.context, None, None)
    return found.arrays.get("features", found.score)


@pytest.mark.parametrize("method", STREAMING)
def test_a_question_of_the_run_gets_its_stored_features_again(run, detector_of, model, method):
    detector, example = detector_of(method), run.examples()[3]
    stored = run.features(method)[3] if run.has_array(method) else run.table[method][3]
    np.testing.assert_allclose(features(detector, model, example), stored, atol=1e-3, rtol=1e-3)
    verdict = detector.score(model, example.question, example.context)
    assert verdict.answer == example.response
    assert verdict.risk == pytest.approx(detector.score_run(run)["risk"][3], abs=1e-3)


@pytest.mark.parametrize("method", ["loud", "fused"])
def test_dud_is_traced_with_the_detectors_settings(run, detector_of, model, monkeypatch, method):
    monkeypatch.setattr(mechuq.Case, "seed", lambda case, purpose: mechuq.data.seed_for(0, purpose, run.table["id"][3]))
    found = features(detector_of(method), model, run.examples()[3])
    np.testing.assert_allclose(found, run.features(method)[3], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", ["loud", "dud_gradient", "flue", "ln_entropy", "p_true", "fused"])
def test_a_question_has_one_risk_alone_or_in_a_file(detector_of, model, method):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello?"}]
    rows = [{"question": "New?"}, {"question": "Other?", "context": "Text.", "response": "Yes."}, {"messages": chat}]
    detector = detector_of(method)
    table = detector.score_file(model, rows, progress=False)
    verdicts = [detector.score(model, *given) for given in (["New?"], ["Other?", "Text.", "Yes."], [chat])]
    assert table["answer"].tolist() == [verdict.answer for verdict in verdicts] and table["error"].isna().all()
    assert table["warnings"].tolist() == [" ".join(verdict.warnings) for verdict in verdicts]
    np.testing.assert_allclose(table["risk"], [verdict.risk for verdict in verdicts], atol=1e-3)


def test_scoring_a_file_resumes_and_tries_a_failure_again(detector_of, model, tmp_path, monkeypatch):
    detector, done, applied = detector_of("flue"), [], applying.Applier.applied

    def counted(self, case):
        done.append(case.example.id)
        if len(done) in (2, 3):
            raise MemoryError if len(done) == 2 else KeyboardInterrupt
        return applied(self, case)

    monkeypatch.setattr(applying.Applier, "applied", counted)
    with pytest.raises(KeyboardInterrupt):
        detector.score_file(model, EXAMPLES[:4], tmp_path, progress=False)
    assert detector.score_file(model, EXAMPLES[:4], tmp_path, progress=False)["risk"].notna().sum() == 4
    assert done == ["e0", "e1", "e2", "e1", "e2", "e3"]
    score_file = partial(detector_of("perplexity").score_file, model, EXAMPLES[:4], progress=False)
    assert score_file(tmp_path).equals(score_file())  # another detector's work is not taken for its own


@pytest.mark.parametrize("method", STREAMING)
def test_a_stream_gives_the_score_of_each_prefix(detector_of, model, method):
    detector = detector_of(method)
    tokens, risks = zip(*detector.stream(model, "New?", decoding=Decoding(6)), strict=True)
    verdicts = [detector.score(model, "New?", decoding=Decoding(count)) for count in range(1, 7)]
    assert list(tokens) == verdicts[-1].tokens and risks[-1] == verdicts[-1].risk
    np.testing.assert_allclose(risks, [verdict.risk for verdict in verdicts], atol=1e-4)
    if method == "flue":
        np.testing.assert_allclose(risks, verdicts[-1].token_risk, atol=1e-4)


def test_a_stream_does_not_wait_for_the_end(detector_of, model, monkeypatch):
    begun, make = [], applying.greedy_generation
    monkeypatch.setattr(applying, "greedy_generation", lambda *arguments: begun.append(make(*arguments)) or begun[-1])
    next(detector_of("flue").stream(model, "New?", decoding=Decoding(30)))
    assert len(begun[0].rows[0].draft.ids) == 2


@pytest.mark.parametrize("stop", [0, 3])
def test_a_stream_that_meets_a_stop_token_ends_on_the_score(detector_of, model, monkeypatch, stop):
    detector = detector_of("flue")
    ids = detector._applier.apply(model, "New?", None, None, None).answer.ids.tolist()
    monkeypatch.setattr(model, "stop_ids", frozenset([ids[stop]]))
    steps, verdict = list(detector.stream(model, "New?")), detector.score(model, "New?")
    assert [step.token for step in steps] == (verdict.tokens or [""]) and steps[-1].risk == verdict.risk
    assert len(verdict.tokens) == stop


def test_only_methods_without_further_passes_stream(detector_of, model):
    streaming = {config.name for config in configure("all", {}) if config.method.streams}
    assert streaming >= {*STREAMING[:-1]}
    assert streaming.isdisjoint({"dud", "semantic_entropy", "mc_dropout", "verbalized"})
    for method in ("loud", "fused"):
        with pytest.raises(MechuqError, match="cannot stream"):
            detector_of(method).stream(model, "New?")


def test_a_verdict_of_dud_explains_itself(run, detector_of, model):
    detector = detector_of("loud")
    verdict = detector.score(model, "Q1?", "Passage 1.", f"One. {MARKUP}")
    assert verdict.sentences == ["One.", MARKUP] and verdict.sentence_risk.shape == (2,)
    assert len(verdict.token_risk) == len(verdict.tokens) == len(verdict.to_frame())
    assert [warning.split(" has ")[0] for warning in verdict.warnings] == ["The answer"]

    right, table = run.features("loud")[run.table["correct"]].reshape(-1, 2, tiny.N_LAYERS), verdict.deviations
    assert table["deviation"].abs().is_monotonic_decreasing
    by_site = table.sort_values(["module", "layer"])
    np.testing.assert_allclose(by_site["typical"], np.median(right, axis=0).flatten())
    beyond = by_site.query("layer == 3")["score"].abs() > np.percentile(abs(right[:, :, 3]), 75, axis=0)
    assert verdict.quadrant.startswith(f"Q{1 + beyond @ [1, 2]}")
    assert "<img" not in verdict._repr_html_() and verdict.quadrant in verdict._repr_html_() and verdict.plot().data

    lone = detector.score(model, "Q1?", "Passage 1. " * 5, "One.")
    assert lone.sentence_risk == pytest.approx([lone.risk], abs=1e-5) and "The input has 57" in lone.warnings[0]


@pytest.mark.parametrize("method", ["loud", "flue", "perplexity"])
def test_an_empty_answer_has_a_risk(detector_of, model, method):
    verdict = detector_of(method).score(model, "New?", answer="")
    assert 0 < verdict.risk < 1 and verdict.quadrant is None and "empty answer" in verdict._repr_html_()
    assert (verdict.token_risk is None) == (method == "perplexity")


def test_another_model_is_refused(detector_of, model, folder_of, tmp_path):
    detector, other = detector_of("perplexity"), mechuq.load(tiny.save(tmp_path / "other", seed=1))
    risk = detector.score(model, "New?").risk
    for refused in (
        lambda: detector.score(other, "New?"),
        lambda: detector.score_file(other, EXAMPLES, tmp_path / "w"),
    ):
        with pytest.raises(MechuqError, match="fitted for another model"):
            refused()
    assert not (tmp_path / "w").exists()
    with pytest.warns(UserWarning, match="fitted in float32"):
        detector.score(mechuq.load(folder_of("llama"), dtype="bfloat16"), "New?")
    assert detector.score(model.lens, "New?").risk == pytest.approx(risk)


def test_stored_features_of_other_settings_are_refused(detector_of, model, tmp_path):
    other = mechuq.run(model, EXAMPLES, tmp_path, ["dud"], limit=1, decoding=Decoding(2), progress=False)
    with pytest.raises(MechuqError, match=r"its dud with noise=0\.15, not 0\.3"):
        detector_of("loud").score_run(other)


@pytest.mark.parametrize("method", ["flue", "loud"])
def test_a_batch_gets_the_risks_of_its_questions_alone(detector_of, model, method):
    detector, chat = detector_of(method), [{"role": "user", "content": "Why?"}]
    asked = [("Who?", "Ada did.", None), (chat, None, "Because"), ("Where, then?", None, None)]
    alone = [detector.score(model, *one) for one in asked]
    together = detector.score(model, *zip(*asked, strict=True))
    assert [verdict.answer for verdict in together] == [verdict.answer for verdict in alone]
    assert [verdict.risk for verdict in together] == pytest.approx([verdict.risk for verdict in alone], abs=1e-4)


def test_token_ids_get_the_risk_of_their_text(detector_of, model):
    detector = detector_of("linear_probe")
    prompt, answer = torch.tensor(detector.prompt(model.tokenizer, "Who?")), model.text.encode("Ada")[0]
    expected = detector.score(model, "Who?", answer="Ada").risk
    for given in ["Ada", answer, torch.tensor([*answer, model.tokenizer.eos_token_id, 7])]:
        assert detector.score(model, prompt, answer=given).risk == pytest.approx(expected, abs=1e-6)
    assert detector.score(model, prompt[None])[0].risk == pytest.approx(detector.score(model, "Who?").risk, abs=1e-6)
    with pytest.raises(MechuqError, match="do not say where the question lies"):
        detector_of("dud_gradient").score(model, prompt[None], answer="Ada")
    for arguments, message in [
        ((["Who?", "Why?"], None, "Ada"), "one answer for each"),
        (("Who?", None, ["Ada"]), "takes one answer"),
        ((prompt, "A passage."), "no context"),
        ((torch.tensor([[model.tokenizer.eos_token_id, 5], [5, 6]]),), "padded"),
        ((torch.tensor([[model.tokenizer.eos_token_id] * count + [5] * (3 - count) for count in (1, 2)]),), "padded"),
        (([5, 10**6],), "outside the model's vocabulary"),
    ]:
        with pytest.raises(MechuqError, match=message):
            detector.score(model, *arguments)
