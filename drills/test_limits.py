"""Input past a limit gets an error of one line, within ten seconds of processor time and one more gigabyte."""

import json
import resource

import psutil
import pytest

import mechuq


def cap():
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    resource.setrlimit(resource.RLIMIT_DATA, 2 * (psutil.Process().memory_info().data + 2**30,))


def record(**more):
    return json.dumps({"question": "Who?"} | more)


FILES = {
    "record.json": (lambda: record(context="word " * 10_000_000), "the limit is 2,000,000"),
    "record.csv": (lambda: "question,context\nWho?," + "word " * 10_000_000, "the limit is 2,000,000"),
    "reference.json": (lambda: record(answer="word " * 100_000), "the limit is 20,000"),
    "nesting.json": (lambda: "[" * 10_000_000, "nested too deeply"),
    "cell.csv": (lambda: "question,answer\nWho?,['a'" + "[" * 500_000 + "]" * 500_001, "Record 1"),
    "prompt.json": (lambda: record(context="word " * 399_000), "more than the 1024"),
    "answer.json": (lambda: record(response="word " * 399_000), "more than the 1024"),
    "columns.csv": (lambda: ",".join(["question", *map(str, range(200_000)), "199999"]), "Two columns"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_quick_refusal(start, model, tmp_path, name):
    (content, message), data, log = FILES[name], tmp_path / name, tmp_path / "errors.txt"
    data.write_text(content())
    process = start(["run", "--model", model, "--data", data, "--out", tmp_path / "run"], log, cap)
    process.join()
    last = log.read_text().splitlines()[-1]
    assert process.exitcode == 1 and last.startswith("Error: ") and message in last and len(last) < 1000
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith(".json")])
def test_such_a_row_costs_the_others_nothing(start, model, tmp_path, name):
    (content, message), data, out = FILES[name], tmp_path / "rows.jsonl", tmp_path / "run"
    data.write_text("\n".join([record(question="Why?"), content(), record(question="How?")]))
    arguments = ["run", "--model", model, "--data", data, "--out", out, "--methods", "length", "--max-new-tokens", 2]
    process = start(arguments, tmp_path / "errors.txt", cap)
    process.join()
    assert process.exitcode == 0, (tmp_path / "errors.txt").read_text()
    table = mechuq.open_run(out).table
    assert table["length"].notna().tolist() == [True, False, True]
    assert message in table["error"][1] and len(table["error"][1]) < 1000
