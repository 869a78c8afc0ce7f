import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import mechuq
from mechuq import engine
from mechuq.data import seed_for
from mechuq.engine import case
from mechuq.methods import asking
from mechuq.methods.combined import TAUGHT
from mechuq.methods.registry import built_in_names
from mechuq.model.prompts import Prompter
from tests import oracle, tiny
from tests.synthetic import PLAIN, TRAINED


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Tiny random helper models, and a small sample for FLUE's block."""

    def helper(*labels):
        return tiny.save_helper(tmp_path_factory.mktemp("helper"), *labels)

    nli, flue = (
        {"nli_model": helper("neutral", "entailment", "contradiction")},
        {"calibration_examples": 2, "epsilon": 1},
    )
    found = {"semantic_entropy": nli, "semantic_entropy_discrete": nli, "sep": nli, "flue": flue, "flue_mean": flue}
    found["flue_tuned"] = {"calibration_examples": 2, "lens_tokens": 32}
    return found | {name: {"similarity_model": helper("score")} for name in ("sar", "cocoa")}


def assert_all_scored(run):
    for name in run.methods:
        errors = run.results(name)["error"].dropna()
        assert errors.empty or (name == "verbalized" and errors.str.contains("no number").all()), errors.iloc[0]
        assert run.results(name)["tried"].all()


def test_all_methods_share_one_answer_one_clean_pass_and_one_batch_of_samples(run_in, settings, monkeypatch):
    flues = {name: settings[name] for name in ("flue", "flue_tuned")}
    run_in(methods=["p_true", *flues], settings=flues, limit=1)  # these prepare on other examples
    calls = []
    for module, name in ((engine, "prefill"), (engine, "greedy"), (engine, "read"), (case, "draw_samples")):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, f=function: calls.append(f.__name__) or f(*args))
    run = run_in(
        methods=[name for name in built_in_names() if name != "flue_mean"],
        limit=3,
        settings={k: v for k, v in settings.items() if k != "flue_mean"},
    )
    assert sorted(calls) == ["draw_samples", "greedy", "prefill", "read"]  # `read` is for the stored answer
    assert_all_scored(run)
    trained = TRAINED | {"head_ablation": "linear", "token_probe": "tokens", "lookback_lens": "linear"}
    trained |= {"harp": "riskiest_token", "lap_eigvals": "pca_linear", "combined": "combined"}
    assert {name: run.methods[name].probe for name in run.methods if run.has_array(name)} == trained
    assert set(built_in_names()) == {*PLAIN, *trained}


def test_given_answers_are_scored_as_given_by_every_method(run_in, examples, settings):
    given = [
        replace(example, response=text) for example, text in zip(examples, ["r0", "北京\nand more", " "], strict=False)
    ]
    run = run_in(methods="all", examples=given, settings=settings)
    assert_all_scored(run)
    assert run.table["answer"].tolist() == ["r0", "北京\nand more", ""] and run.given_answers
    assert run.table["correct"].tolist() == [True, False, False] and run.table["empty"].tolist() == [False, False, True]
    assert not run.features("dud")[2].any() and run.results("dud")["flagged"][2]
    assert run.table["perplexity"][2] == pytest.approx(tiny.VOCABULARY)


def test_a_proxy_scores_another_runs_answers_without_generating(run_in, model_of, monkeypatch):
    settings = {"model": model_of("gpt2"), "label": "f1", "style": mechuq.PromptStyle("Guess.")}
    run_in("proxy", ["length"], examples=run_in("first", limit=2, **settings))
    first = run_in("first", **settings)
    monkeypatch.setattr(engine, "greedy", None)
    proxy = run_in("proxy", ["flue_mean"], examples=first, settings={"flue_mean": {"layers": [2, 3]}})
    columns = ["id", "answer", "correct"]
    assert sorted(proxy.table[columns].to_numpy().tolist()) == sorted(first.table[columns].to_numpy().tolist())
    assert (proxy.shots, proxy.label, proxy.manifest["settings"]["instruction"]) == (first.shots, "f1", "Guess.")
    assert proxy.table["flue_mean"].notna().all()


def test_stored_values_are_those_of_the_generated_ids(run_in, model, examples):
    run = run_in(methods=["dud", "token_entropy", "linear_probe", "question_only", "saplma"], limit=1)
    row = run.answers.iloc[0]
    prompt = Prompter(model.text, shots=run.shots).prompt(examples[row["position"]])
    answer = torch.tensor(row["answer_ids"])
    noise = mechuq.Noise(seed=seed_for(0, "noise", row["id"])).draw(model, prompt.mask("query"))[0]
    clean, corrupt, restored = (values.exp() for values in oracle.trace(tiny.hf_model(), prompt.ids, answer, noise))
    np.testing.assert_allclose(np.exp(row["log_probs"]), clean, rtol=1e-3)
    np.testing.assert_allclose(run.arrays("dud", "p_restored")[0], restored, rtol=1e-3)
    effect = (clean - corrupt).mean().item()
    expected = (restored - corrupt).mean(-1).flatten() / np.copysign(max(abs(effect), 0.01), effect)
    np.testing.assert_allclose(run.features("dud")[0], expected, atol=1e-3)

    with torch.no_grad():
        states = torch.cat(
            tiny.hf_model()(torch.cat([prompt.ids, answer])[None], output_hidden_states=True).hidden_states
        )
    np.testing.assert_allclose(run.features("linear_probe")[0, :3], states[1:4, -1], atol=1e-3)
    np.testing.assert_allclose(run.features("question_only")[0, :3], states[1:4, len(prompt.ids) - 1], atol=1e-3)
    np.testing.assert_allclose(run.features("saplma")[0], states[3, -1], atol=1e-3)


@pytest.mark.parametrize("layers", ["1-3", "adaptive"])
def test_flue_in_a_run_equals_flue_for_one_question(run_in, model, examples, layers):
    run = run_in(
        methods=["flue", "flue_mean"],
        shots=0,
        limit=1,
        settings=dict.fromkeys(["flue", "flue_mean"], {"layers": layers, "calibration_examples": 1}),
    )
    example = examples[run.answers["position"][0]]
    alone = mechuq.sample_layers(model, example.question, example.context, layers=layers, decoding=mechuq.Decoding(3))
    np.testing.assert_allclose(run.features("flue")[0], torch.stack([*alone.measures.values()], dim=1), atol=1e-4)
    assert run.table["flue_mean"][0] == pytest.approx(alone.token_uncertainty.mean().item(), abs=1e-4)
    np.testing.assert_allclose(run.methods["flue"].prepared["similarity"], alone.similarity, atol=1e-4)


def test_asking_methods_score_the_chance_of_being_wrong(run_in, monkeypatch):
    monkeypatch.setattr(asking, "chances_of_true", lambda *arguments: [0.7])
    monkeypatch.setattr(asking, "replies", lambda *arguments: ["90%."])
    run = run_in(methods=["p_true", "verbalized"], limit=1, shots=2)
    assert run.table.loc[0, ["p_true", "verbalized"]].tolist() == pytest.approx([0.3, 0.1])
    assert [worked["question"] for worked in run.methods["p_true"].prepared] == [shot.question for shot in run.shots]


def test_a_run_from_before_samples_were_settings_resumes_with_the_same_numbers(run_in):
    methods = ["ln_entropy", "eigenscore"]
    file = run_in("old", methods, limit=1).path / "manifest.json"
    manifest = json.loads(file.read_text())
    for entry in manifest["methods"].values():
        entry["settings"] = {}
    file.write_text(json.dumps(manifest))
    resumed, fresh = (run_in(name, methods, limit=2).table[methods] for name in ("old", "fresh"))
    np.testing.assert_allclose(resumed, fresh, atol=1e-4)
    with pytest.raises(mechuq.MechuqError, match="samples"):
        run_in("old", methods, settings={"ln_entropy": {"samples": 3}})


def test_unanswerable_questions_are_left_out_unless_asked_for(run_in):
    examples = [
        mechuq.Example("a", "A?", references=["x"], response="x"),
        mechuq.Example("b", "B?", answerable=False, response="Unanswerable."),
        mechuq.Example("c", "C?", answerable=False, response="x"),
        mechuq.Example("d", "D?", response="x", correct=False),
    ]
    assert run_in(examples=examples).table["id"].tolist() == ["a", "d"]
    assert run_in("all", examples=examples, unanswerable=True).table["correct"].tolist() == [True, True, False, False]


def test_combined_holds_hugging_faces_likelihoods_and_states(run_in, model, examples):
    run = run_in(methods=["combined"], limit=1)
    row, prepared = run.answers.iloc[0], run.methods["combined"].prepared
    prompt, count = Prompter(model.text, shots=run.shots).prompt(examples[row["position"]]).ids, len(row["answer_ids"])
    with torch.no_grad():
        output = tiny.hf_model()(torch.tensor([[*prompt, *row["answer_ids"]]]), output_hidden_states=True)
    taught, surprisal, tokens, end, *states = np.split(run.features("combined")[0], prepared["starts"])
    assert prepared["layers"] == [1, 2, 3] and len(states) == 6
    after = torch.distributions.Categorical(logits=output.logits[0, -1])
    np.testing.assert_allclose(end, [np.log(after.entropy().item() + 0.05), after.probs.max().item()], atol=1e-3)
    np.testing.assert_allclose(np.exp([*surprisal, tokens[-1]]), [0.05 - sum(row["log_probs"]), count], rtol=1e-3)
    assert taught == pytest.approx(np.concatenate([surprisal, tokens, end]) @ TAUGHT, abs=1e-4)
    scaled = torch.nn.functional.rms_norm(output.hidden_states[2][0, -count:], [tiny.D_MODEL])
    np.testing.assert_allclose([states[0], states[3]], torch.stack([scaled[-1], scaled.mean(0)]), atol=1e-3)


def test_flue_sweeps_only_when_asked(run_in):
    block = {"layers": "1-3", "calibration_examples": 1}
    run = run_in(methods=["flue", "swept=flue"], settings={"flue": block, "swept": block | {"sweeps": True}}, limit=1)
    assert run.has_array("swept", "by_size") and not run.has_array("flue", "by_size")


def test_the_default_methods_include_the_best_one(run_in):
    run = run_in(methods=None, limit=1)
    assert run.results("combined")["scored"].all() and "dud" in run.methods


def test_every_method_counts_an_edits_negative_position_from_the_prompts_end(run_in, model, examples, settings):
    [example] = examples[:1]
    last = len(Prompter(model.text).prompt(example).ids) - 1
    # These have prompts of their own, whose ends lie elsewhere.
    methods = [name for name in built_in_names() if name not in ("p_true", "verbalized", "token_probe")]
    options = {"examples": [example], "shots": 0, "settings": settings}
    runs = [
        run_in(str(at), methods, edits=[mechuq.Edit.ablate("mlp_out", [1], positions=[at])], **options)
        for at in (-1, last)
    ]
    assert_all_scored(runs[0])
    for name in methods:
        found, expected = (run.features(name)[0] if run.has_array(name) else run.table[name] for run in runs)
        np.testing.assert_allclose(found, expected, atol=2e-3, rtol=1e-3, err_msg=name)
