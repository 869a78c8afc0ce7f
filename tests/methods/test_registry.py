import pytest

import mechuq
from mechuq import MechuqError
from mechuq.methods.config import MethodConfig, configure
from mechuq.methods.registry import all_methods, built_in_names


def test_no_built_in_name_can_be_taken():
    for name in built_in_names():
        with pytest.raises(MechuqError, match="name of a built-in method"):
            mechuq.method(name)(lambda case: 7.0)
    with pytest.raises(MechuqError, match="already a method"):
        configure("combined=length", {})


def test_a_users_method_is_theirs_whatever_its_module_is_called():
    def mine(case):
        return 1.0

    mine.__module__ = "mechuq.methods_of_mine"
    mechuq.method(mine)
    assert not all_methods()["mine"].is_built_in and all_methods()["token_probe"].is_built_in
    assert [config.name for config in configure("all", {})] == [*sorted(built_in_names()), "mine"]


@pytest.mark.parametrize("function", [lambda case, limit=2: limit, lambda case, probe="linear": 0])
def test_an_argument_that_the_run_would_take_for_itself_is_refused(function):
    with pytest.raises(MechuqError, match="rename that argument of mine"):
        mechuq.method("mine")(function)


@pytest.mark.parametrize(("name", "setting"), [("head_ablation", "tokens"), ("flue", "calibration_examples")])
def test_a_count_of_zero_is_refused_and_not_taken_for_one(run_in, name, setting):
    with pytest.raises(MechuqError, match="at least one"):
        run_in(methods=[name], settings={name: {setting: 0}})


def test_a_config_is_stored_without_its_limit():
    [config] = configure("sure=p_true", {"sure": {"samples": 3, "limit": 2}})
    settings = {"samples": 3, "temperature": 1.0}
    entry = {"kind": "p_true", "settings": settings, "prepared": None, "probe": "linear", "probability": True}
    assert config.to_json() == entry and config.limit == 2
    assert MethodConfig.from_json("sure", entry) == MethodConfig("sure", "p_true", settings, "linear", None, True)
