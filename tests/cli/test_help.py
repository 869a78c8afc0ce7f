import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import typer

import mechuq
from mechuq import cli
from mechuq.methods import registry


def test_an_unknown_option_fails(command):
    assert command("report run --out report --colour red")[0] == 2


def test_the_version_and_help_need_no_torch():
    program = "import sys; from mechuq.cli import app\n"
    program += "for line in (['--version'], ['run', '--help']): app(line, standalone_mode=False)\n"
    program += "print({'torch', 'pandas'} & set(sys.modules))"
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert (lines[0], lines[-1]) == (f"mechuq {project['version']}", "set()")


def headings_of(command, name):
    """The heading of each option in a command's help."""
    sections = re.findall(r"^(\w.*):\n((?: .*\n)+)", command(f"{name} --help")[1], re.MULTILINE)
    return [(flag, heading) for heading, rows in sections for flag in re.findall(r"^  (--\S+)", rows, re.MULTILINE)]


def test_help_lists_every_option_once_and_in_short_groups(command):
    for name, declared in typer.main.get_command(cli.app).commands.items():
        shown = headings_of(command, name)
        flags = [one.opts[0] for one in declared.params if one.param_type_name == "option"]
        assert sorted(flag for flag, _ in shown) == sorted([*flags, "--help"])
        assert max(Counter(heading for _, heading in shown).values()) <= 10, name


def test_help_cuts_off_no_commands_summary(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    summaries = command("--help")[1].partition("Commands:")[2]
    assert "redraw" in summaries and "..." not in summaries


def test_an_option_with_two_meanings_goes_under_the_heading_that_fits(command):
    assert ("--instruction", "The prompt") in headings_of(command, "run")
    assert ("--instruction", "A language model as judge") in headings_of(command, "label")


def test_methods_lists_what_is_registered(command):
    built_in = registry.built_in_names()

    @mechuq.method(probe="mlp")
    def mine(case, depth=2, kinds=("a", "b")):
        """Costs one pass.

        More that is not shown."""

    assert {*built_in, "mine"} <= {*command("methods")[1].splitlines()}
    expected = 'mine\n  Costs one pass.\n  Needs labels, to train the mlp probe.\n  Settings: depth=2, kinds=["a","b"]'
    assert command("methods mine")[1].split("\n\n")[0] == expected
    assert "Unknown method 'dudd'" in command("methods dudd")[0]


def test_methods_says_which_need_labels(command):
    trained = ["dud", "flue", "linear_probe", "question_only", "head_ablation", "llm_check"]
    for name in [*trained, "perplexity", "flue_mean", "semantic_entropy", "sep"]:
        assert ("Needs labels" in command(f"methods {name}")[1]) == (name in trained), name
