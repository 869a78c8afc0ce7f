import errno
import os
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

import mechuq
from mechuq import Decoding, MechuqError, PromptStyle, engine
from mechuq.engine.session import TimedCache as Ledger
from mechuq.runs import collect
from tests import tiny


def counting():
    seen = []

    @mechuq.method("counted")
    def counted(case):
        seen.append(case.example.id)
        return 1.0

    return seen


def test_a_run_has_the_promised_table_and_features(run_in):
    run = run_in(methods=None)
    assert {"id", "group", "question", "answer", "correct", "perplexity", "length"} <= set(run.table)
    assert len(run.table) == 4 and run.table["correct"].dtype == bool and "dud" not in run.table
    assert run.features("dud").shape == (4, 2 * tiny.N_LAYERS)
    assert run.table["length"].tolist() == run.answers["tokens"].map(len).tolist()
    assert {path.suffix for path in run.path.rglob("[!.]*.*")} == {".json", ".parquet", ".safetensors"}


def test_shots_leave_the_pool_with_their_groups(run_in):
    run = run_in(limit=None)
    assert len(run.shots) == 3 and len(run) == 24 - 6
    assert not set(run.table["group"]) & {shot.group for shot in run.shots}


def test_order_limits_and_resuming_change_nothing(run_in, examples):
    methods = ["dud", "flue_mean", "ln_entropy", "mc_dropout"]
    settings = {"flue_mean": {"epsilon": 1.0, "calibration_examples": 5}}
    whole = run_in("whole", methods, limit=6, settings=settings)
    run_in("parts", ["flue_mean"], limit=2, settings=settings, examples=examples[::-1])
    parts = run_in("parts", methods, limit=6, settings=settings, examples=examples[::-1])
    assert parts.table["answer"].tolist()[::-1] == whole.table["answer"].tolist()
    np.testing.assert_allclose(parts.features("dud")[::-1], whole.features("dud"), atol=1e-4)
    np.testing.assert_allclose(parts.table[methods[1:]][::-1], whole.table[methods[1:]], atol=1e-4)
    assert parts.methods["flue_mean"].prepared["layers"] == whole.methods["flue_mean"].prepared["layers"]


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(st.permutations(range(6)), st.integers(1, 6), st.integers(1, 6))
def test_any_order_batch_size_and_interruption_give_one_result(model_of, tmp_path_factory, order, batch_size, first):
    examples = [mechuq.Example(f"e{i}", "Who? " * (1 + 3 * i)) for i in range(6)]
    run = partial(mechuq.run, model_of("llama"), methods="dud,ln_entropy", decoding=Decoding(3), progress=False)
    expected, out = (
        run(examples, tmp_path_factory.getbasetemp() / "alone", batch_size=1),
        tmp_path_factory.mktemp("any"),
    )
    for limit in (first, None):
        found = run([examples[index] for index in order], out, limit=limit, batch_size=batch_size)
    assert found.answers["answer_ids"].tolist() == expected.answers["answer_ids"][order].tolist()
    np.testing.assert_allclose(found.features("dud"), expected.features("dud")[order], atol=1e-4)
    np.testing.assert_allclose(found.table["ln_entropy"], expected.table["ln_entropy"][order], atol=1e-4)


def test_an_over_long_context_is_an_error_or_else_shortened_and_flagged(run_in):
    examples = [mechuq.Example("long", "Who?", "word " * 900), mechuq.Example("short", "Who?", "word")]
    assert "max_prompt_tokens" in run_in("whole", examples=examples).table["error"][0]
    run = run_in(methods="dud,verbalized", examples=examples, style=PromptStyle(max_prompt_tokens=300))
    assert run.answers["shortened"].tolist() == [True, False] and "1 had their context shortened" in run.summary()
    assert run.results("dud")["scored"].all() and "tokens" not in str(run.results("verbalized")["error"][0])


def test_a_full_disk_is_named_and_the_run_resumes(run_in, monkeypatch):
    def fail(descriptor):
        if next(writes) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    expected, writes = run_in("whole"), iter(range(100))
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*\.(parquet|safetensors)"):
        patch.setattr(collect, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(os, "fsync", fail)
        run_in()
    np.testing.assert_allclose(run_in().table["perplexity"], expected.table["perplexity"], rtol=1e-4)


def test_running_again_computes_only_what_is_missing(run_in, monkeypatch):
    seen = counting()
    first = run_in(methods=["counted"], limit=3)
    run_in(methods=["counted"], limit=5)
    assert len(seen) == len(set(seen)) == 5 and set(seen[:3]) == set(first.table["id"])
    monkeypatch.setattr(engine, "greedy", None)
    assert run_in(methods=["counted", "length"], limit=5).table["length"].notna().all() and len(seen) == 5


def test_one_folder_holds_a_method_at_two_settings(run_in):
    run_in(methods=["dud"])
    with pytest.raises(MechuqError, match=r"holds dud with noise=0\.15, not 0\.5"):
        run_in(methods=["dud"], settings={"dud": {"noise": 0.5}})
    run = run_in(methods=["dud", "loud=dud"], settings={"loud": {"noise": 0.5, "limit": 2}})
    assert run.results("loud")["scored"].sum() == 2
    assert np.nanmax(np.abs(run.features("loud") - run.features("dud"))) > 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shots": 1}, "other shots"),
        ({"seed": 1}, "seed=0, not 1"),
        ({"style": PromptStyle("Guess.")}, "instruction=None, not 'Guess.'"),
        ({"decoding": Decoding(4)}, "max_new_tokens=3, not 4"),
    ],
)
def test_another_prompt_or_decoding_is_refused_before_the_model_loads(run_in, change, message):
    run_in()
    with pytest.raises(MechuqError, match=message):
        run_in(model=lambda: pytest.fail("loaded"), **change)


def test_another_model_is_refused(run_in, model_of, folder_of):
    run_in()
    with pytest.raises(MechuqError, match=r"another model .* fingerprint differs"):
        run_in(model=model_of("gpt2"))
    with pytest.raises(MechuqError, match="dtype is float32, not bfloat16"):
        run_in(model=mechuq.load(folder_of("llama"), dtype="bfloat16"))


def test_data_may_grow_but_not_change(run_in, examples):
    shots = run_in(examples=examples[:12], limit=None).shots
    with pytest.raises(MechuqError, match="other data"):
        run_in(examples=[replace(examples[0], references=["changed"]), *examples[1:]])
    for _ in range(2):
        grown = run_in(limit=None)
        assert grown.shots == shots and len(grown) == 18


def test_the_paper_preset(run_in, examples):
    run = run_in(methods=["dud", "flue"], preset="paper", limit=1, settings={"flue": {"layers": "2-3"}})
    assert [shot.id for shot in run.shots] == ["e0", "e2", "e4"] and run.manifest["settings"]["shots_in_system"]
    assert run.methods["dud"].settings["span"] == "prompt" and run.features("flue")[0].shape[1] == 1


def test_users_add_scores_and_features_with_a_decorator(run_in):
    @mechuq.method
    def worst_token(case, power=1.0):
        return (-case.clean.log_probs.min()) ** power

    @mechuq.method("last_state", probe="mlp")
    def state(case):
        return case.clean.states[-1, -1]

    run = run_in(methods=[worst_token, "last_state"], settings={"worst_token": {"power": 2}})
    assert run.table["worst_token"].tolist() == pytest.approx([min(p) ** 2 for p in run.answers["log_probs"]])
    assert run.features("last_state").shape == (4, tiny.D_MODEL) and run.methods["last_state"].probe == "mlp"
    with pytest.raises(MechuqError, match="built-in"):
        mechuq.method("dud")(state)


def test_a_failure_is_recorded_and_tried_again_and_the_run_goes_on(run_in):
    outcomes = iter([1.0, ZeroDivisionError("oh"), float("nan"), mechuq.NoScore("Nothing."), 2.0, 3.0])

    @mechuq.method
    def flaky(case):
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    run = run_in(methods=[flaky, "length"])
    assert set(run.results("flaky")["error"].dropna()) == {
        "ZeroDivisionError: oh",
        "A value is not finite (score).",
        "Nothing.",
    }
    assert run.table["length"].notna().all() and "flaky failed on 3" in run.summary()
    assert sorted(run_in(methods=[flaky]).table["flaky"].dropna()) == [1, 2, 3]


def test_a_batch_that_fails_is_reported_and_only_the_example_at_fault_is_lost(run_in, monkeypatch):
    greedy, culprits = engine.greedy, []

    def faulty(model, starts, decoding):
        culprits.append(starts[-1].ids.tolist())
        return 1 / 0 if culprits[0] in [start.ids.tolist() for start in starts] else greedy(model, starts, decoding)

    with monkeypatch.context() as patched, pytest.warns(UserWarning, match="batch of 4 .*ZeroDivisionError"):
        patched.setattr(engine, "greedy", faulty)
        table = run_in().table
    assert table["error"].notna().tolist() == table["correct"].isna().tolist() == table["perplexity"].isna().tolist()
    assert table["error"].count() == 1 and run_in().table["error"].count() == 0


def test_ten_failures_of_one_kind_in_a_row_stop_the_run_and_keep_its_work(run_in, tmp_path):
    mechuq.method("broken")(lambda case: {}["key"])
    with pytest.raises(MechuqError, match="10 failures in a row of broken: KeyError"):
        run_in(methods=["length", "broken"], limit=15)
    assert mechuq.open_run(tmp_path / "run").table["length"].count() == 10


def test_ctrl_c_keeps_the_work_so_far(run_in, tmp_path):
    calls = iter(range(100))

    @mechuq.method
    def impatient(case):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return 0.0

    with pytest.raises(KeyboardInterrupt):
        run_in(methods=[impatient])
    assert mechuq.open_run(tmp_path / "run").table["impatient"].count() == 2
    assert run_in(methods=[impatient]).table["impatient"].count() == 4 and next(calls) == 5


def test_work_is_saved_as_it_goes(run_in, monkeypatch, tmp_path):
    monkeypatch.setattr(collect, "SAVE_EVERY_SECONDS", 0)
    mechuq.method("stored")(lambda case: mechuq.open_run(tmp_path / "run").results("length")["scored"].sum())
    assert sorted(run_in(methods=["length", "stored"]).table["stored"]) == [1, 2, 3, 4]


def test_a_second_process_is_turned_away(run_in):
    with FileLock(run_in().path / ".collect.lock"), pytest.raises(MechuqError, match="already filling"):
        run_in(limit=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["dudd"]}, "Unknown method 'dudd'"),
        ({"settings": {"perplexity": {"noise": 1}}}, "Unknown setting of perplexity"),
        ({"settings": {"dud": {"noise": 1}}}, "Unknown method in the settings"),
        ({"methods": ["dud"], "settings": {"dud": {"noise": "loud"}}}, "takes a value like 0.15"),
        ({"methods": ["dud"], "settings": {"dud": {"span": "all"}}}, "Unknown noise span"),
        ({"methods": ["answer=dud"]}, "cannot name a method"),
        ({"limit": 0}, "at least 1"),
        ({"label": "bleu"}, "Unknown label rule"),
        ({"preset": "best"}, "Unknown preset"),
        ({"examples": [mechuq.Example("long", "word " * 900)]}, "example 'long'.* more than the 1024"),
        ({"examples": [mechuq.Example("same", "?")] * 2}, "'same' is repeated"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(run_in, tmp_path, options, message):
    with pytest.raises(MechuqError, match=message):
        run_in(**options)
    assert not list(tmp_path.rglob("[!.]*.*"))


def test_a_folder_of_other_files_is_refused(run_in, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(MechuqError, match="not empty"):
        run_in(".")


@pytest.mark.parametrize("pattern", ["answers/*.parquet", "results/*.parquet", "results/*.safetensors"])
def test_a_truncated_or_foreign_shard_is_named(run_in, pattern):
    [shard], [foreign] = (run_in(name).path.glob(pattern) for name in ("run", "other"))
    for damage in (lambda: shard.write_bytes(shard.read_bytes()[:-9]), lambda: shutil.copy(foreign, shard)):
        damage()
        with pytest.raises(MechuqError, match=shard.name):
            mechuq.open_run(shard.parents[1]).arrays("perplexity", "tokens")


def test_removing_a_run_leaves_other_files(run_in):
    run = run_in()
    (run.path / ".notes").write_text("mine")
    run.folder.remove()
    assert [path.name for path in run.path.iterdir()] == [".notes"]


def test_a_newer_format_is_refused(run_in):
    run = run_in()
    with run.folder.editing() as manifest:
        manifest["format_version"] = 2
    with pytest.raises(MechuqError, match="needs a newer mechuq"):
        mechuq.open_run(run.path)


def test_each_user_of_shared_work_is_charged_for_it_once():
    now = [0.0]
    ledger = Ledger(lambda: now[0])

    def step(key, seconds, *needs, charge=True):
        def work():
            now[0] += seconds
            return [need() for need in needs]

        return lambda: ledger.share(key, work, charge)

    answer = step("answer", 1)
    samples = step("samples", 10, answer)
    step("first", 100, answer, samples, step("load", 5000, charge=False))()
    step("second", 200, samples)()
    step("third", 300, answer)()
    assert [ledger.cost(key) for key in ("first", "second", "third")] == [111, 211, 301]


def test_a_method_added_later_is_charged_for_the_stored_answer(run_in):
    run_in()
    run = run_in(methods=["length"])
    spent = run.answers["prompt_seconds"] + run.answers["answer_seconds"]
    assert (run.results("length")["seconds"] >= spent).all() and (spent > 0).all()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_method_may_edit_the_weights(run_in, model, monkeypatch):
    monkeypatch.setattr("mechuq.engine.projection.MKL_IS_SLOW", True)
    weight = model.lens.original_model.lm_head.original_component.weight

    @mechuq.method
    def ablated(case):
        kept, states = weight.data.clone(), torch.ones(1, 8, model.d_model)
        assert model.readout(states).any()
        weight.data.zero_()
        largest = model.readout(states).abs().max().item()
        weight.data.copy_(kept)
        return largest

    assert run_in(methods=[ablated]).table["ablated"].tolist() == [0] * 4
