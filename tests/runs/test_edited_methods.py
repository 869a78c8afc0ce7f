import argparse
import linecache
import sys
from collections import deque
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression

import mechuq
from mechuq import MechuqError
from mechuq.runs.code import describe_code, is_same_code, without_state

CELL = """
import functools, math
from dataclasses import dataclass
import numpy as np
import torch

SCALE, WORDS, WEIGHTS, DIRECTION = 2.0, {"up", "down"}, {"first": [1, 2]}, torch.ones(3)
cache, seen, calls = {}, [], 0

@dataclass
class Options:
    offset: float = 0.5

class Reader:
    def __init__(self, depth):
        self.depth, self.count = depth, 0

    def read(self, x):
        self.count += 1
        return x + self.depth * 7

options, reader = Options(), Reader(4)

@functools.cache
def helper(x):
    return x - 11 if x < 9 else helper(x / 2)

@torch.no_grad()
def mine(x, power=3):
    global calls
    calls += 1
    seen.append(x)
    cache[x] = sum(helper(y) for y in WEIGHTS["first"]) + len(WORDS)
    x = math.floor(x)
    try:
        x = reader.read(x)
    except ValueError:
        pass
    return np.mean(cache[x - 28] * SCALE) ** power + options.offset + DIRECTION.sum()
"""


def defined(text, monkeypatch=None):
    """As in a notebook, which keeps a cell's source in `linecache`. Without `monkeypatch`, as at a prompt."""
    name, names = f"<cell {hash(text)} {bool(monkeypatch)}>", {"__name__": "__main__"}
    if monkeypatch:
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
    exec(compile(text, name, "exec"), names)
    return names["mine"]


def in_both_pythons(then, now):
    return [is_same_code(then, now), is_same_code(then | {"python": "another"}, now)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("** power", "* power"),
        ("power=3", "power=4"),
        ("np.mean", "np.median"),
        ("x - 11", "x - 12"),
        ("= 2.0", "= 2.5"),
        ('"down"', '"left"'),
        ("[1, 2]", "[1, 3]"),
        ("ones(3)", "zeros(3)"),
        ("Options()", "Options(0.6)"),
        ("Reader(4)", "Reader(5)"),
        ("depth * 7", "depth * 8"),
        ("    x = math.floor(x)\n    try:\n", "    try:\n        x = math.floor(x)\n"),
    ],
)
def test_an_edit_of_the_code_its_helpers_or_its_constants_shows(monkeypatch, old, new):
    then, now = (describe_code(defined(text, monkeypatch)) for text in (CELL, CELL.replace(old, new)))
    assert in_both_pythons(then, now) == [False, False]


def test_comments_layout_other_code_and_the_methods_own_state_do_not(monkeypatch):
    tidied = CELL.replace("    global calls\n", '    """Mine."""\n    global calls\n\n    # Count.\n')
    method = defined("UNUSED = 1\n\n" + tidied.replace("np.mean(cache", "np.mean(\n        cache"), monkeypatch)
    before = describe_code(method)
    method(1)
    stored = without_state(before, before, describe_code(method))
    method(2)
    assert in_both_pythons(stored, describe_code(method)) == [True, True]
    assert in_both_pythons(stored, describe_code(defined(CELL, monkeypatch))) == [True, True]
    assert in_both_pythons(stored, describe_code(defined(CELL.replace("(4)", "(5)"), monkeypatch))) == [False, False]


def test_code_without_a_source_is_compared_within_one_python():
    assert in_both_pythons(describe_code(defined(CELL)), describe_code(defined(CELL))) == [True, False]


def test_a_helper_in_a_module_of_the_users_counts(tmp_path):
    def with_helper(body):
        module = type(np)("helpers")
        module.__file__ = str(tmp_path / "helpers.py")
        exec(compile(f"def score(x): return {body}", module.__file__, "exec"), vars(module))
        return describe_code(lambda case: module.score(case))

    assert is_same_code(with_helper("x"), with_helper("x")) and not is_same_code(with_helper("x"), with_helper("-x"))


def reading(bias):
    """`add` changes a set, but not a tensor."""
    return lambda case: float(bias.add(1).sum())


def counting(scale):
    config, cache = {"scale": scale, "calls": 0}, {}

    def mine(case):
        config["calls"] += 1
        return cache.setdefault(case.example.id, config["scale"])

    return mine


def through_a_module(weight):
    linear = torch.nn.Linear(1, 1, bias=False)
    linear.weight.data.fill_(weight)
    return lambda case: linear(torch.ones(1)).item()


def through_an_estimator(slope):
    fitted = LinearRegression().fit([[0], [1]], [0, slope])
    return lambda case: fitted.predict([[1]])[0]


def through_a_table(value):
    table = pd.DataFrame({"score": [value]})
    return lambda case: table["score"].iloc[0]


@dataclass(slots=True)
class Slotted:
    scale: float


def holding(held):
    return lambda case: held


HOLDERS = [
    lambda value: argparse.Namespace(scale=value),
    lambda value: torch.tensor(value).add,
    lambda value: deque([value]),
    Slotted,
    torch.nn.LeakyReLU,
]


@pytest.mark.parametrize("hold", HOLDERS)
def test_a_value_counts_whatever_holds_it(hold):
    first, same, other = (describe_code(holding(hold(value))) for value in (1.0, 1.0, 2.0))
    assert is_same_code(first, same) and not is_same_code(first, other)


def test_a_value_in_a_package_of_the_users_counts_however_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "own_project").mkdir()
    (tmp_path / "own_project/config.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(tmp_path)

    def inside(case):
        from own_project.config import SCALE

        return SCALE

    before = describe_code(inside)
    project = sys.modules["own_project"]

    def dotted(case):
        return project.config.SCALE

    dotted_before = describe_code(dotted)
    project.config.SCALE = 2
    assert not is_same_code(before, describe_code(inside)) and not is_same_code(dotted_before, describe_code(dotted))


def test_code_that_defines_a_global_as_it_runs_still_counts(monkeypatch):
    text = "def mine(x):\n    global kept\n    kept = x\n    return kept + 1"
    before = describe_code(method := defined(text, monkeypatch))
    method(1)
    stored = without_state(before, before, describe_code(method))
    assert is_same_code(stored, describe_code(defined(text, monkeypatch)))
    assert not is_same_code(stored, describe_code(defined(text.replace("+ 1", "+ 2"), monkeypatch)))


MAKERS = [counting, through_a_module, through_an_estimator, through_a_table]


@pytest.mark.parametrize("make", [lambda value: reading(torch.tensor([value])), *MAKERS])
def test_a_method_resumes_with_the_values_that_it_read_and_no_others(run_in, make):
    first = make(1.0)
    for limit, own in enumerate([first, first, make(1.0)], 1):
        assert run_in(methods=[mechuq.method("mine")(own)], limit=limit).table["mine"].count() == limit
    with pytest.raises(MechuqError, match="code of mine has changed"):
        run_in(methods=[mechuq.method("mine")(make(2.0))], limit=3)


def giving(value):
    mechuq.method("mine")(lambda case: value)
    return ["mine", "perplexity"]


def test_an_edited_method_is_refused_and_can_be_computed_again(run_in):
    first = run_in(methods=giving(1.0), limit=2)
    with pytest.raises(MechuqError, match=r"code of mine has changed .* recompute=\['mine'\]"):
        run_in(methods=giving(2.0), model=lambda: pytest.fail("loaded"))
    run = run_in(methods=giving(2.0), limit=2, recompute=["mine"])
    assert run.table["mine"].tolist() == [2, 2] and run.results("perplexity").equals(first.results("perplexity"))
    np.testing.assert_equal(run.arrays("perplexity", "tokens"), first.arrays("perplexity", "tokens"))
    assert run_in(methods=giving(2.0)).table["mine"].tolist() == [2] * 4


def test_shards_compute_a_method_again_only_once(run_in):
    run_in(methods=giving(1.0))
    runs = [run_in(methods=giving(2.0), recompute="mine", shard=shard) for shard in ("1/2", "2/2")]
    assert "mine has done 2 of 4" in runs[0].unfinished() and runs[1].table["mine"].tolist() == [2] * 4


def test_a_change_that_is_called_harmless_is_remembered(run_in):
    run_in(methods=giving(1.0), limit=2)
    run_in(methods=giving(1), limit=2, harmless=["mine"])
    assert run_in(methods=giving(1)).table["mine"].tolist() == [1] * 4


def test_a_method_that_has_only_failed_can_be_mended(run_in):
    assert "mine failed on 4" in run_in(methods=giving(None)).summary()
    assert run_in(methods=giving(1.0)).table["mine"].tolist() == [1] * 4


def test_an_older_run_takes_the_code_that_it_next_meets(run_in):
    with run_in(methods=giving(1.0), limit=2).folder.editing() as manifest:
        del manifest["code"]
    assert len(run_in(methods=giving(2.0), limit=3)) == 3
    with pytest.raises(MechuqError, match="has changed"):
        run_in(methods=giving(3.0))
