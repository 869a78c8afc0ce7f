"""The papers' four figures draw their tables, and a published folder opens with them."""

import re

import numpy as np
import pandas as pd
import pytest

from mechuq import evaluation, plots
from mechuq.drawing.look import Look
from mechuq.plots import dud, export, flue, numbers, stored, variants
from mechuq.plots.contents import published_sections
from mechuq.plots.numbers import Numbers


def in_panel(figure, number, **selector):
    return list(figure.select_traces({"xaxis": f"x{number}" if number > 1 else "x", **selector}))


def test_each_module_has_its_curves_and_a_view_of_its_middle_layers(runs):
    figure, wrong = plots.restoration_curves(runs[0]), runs[0].features("dud")[~runs[0].table["correct"]].mean(0)
    for number, sites in enumerate([range(6), range(6, 12), range(1, 4), range(7, 10)], 1):
        [curve] = in_panel(figure, number, name="Wrong answers")
        np.testing.assert_allclose(curve.y, wrong[sites], rtol=1e-5)
    assert plots.restoration_curves(runs[1], "dud_noising").layout.yaxis.title.text == "Noising score"


def test_the_first_mlp_does_not_set_the_scale_of_the_other_panels(runs):
    table = dud.restoration_table(runs[0])
    usual = dud.draw_restoration(table)
    table.loc[(table["module"] == "mlp") & (table["layer"] == 0), "mean"] = 40
    axes = zip(usual.select_yaxes(), dud.draw_restoration(table).select_yaxes(), strict=True)
    assert [one.range == other.range for one, other in axes] == [True, False, True, True]


def test_layer_auroc_is_drawn_against_chance(runs):
    figure, table = plots.layer_auroc(runs[0]), evaluation.layer_auroc(runs[0])
    assert list(in_panel(figure, 2, mode="lines+markers")[0].y) == table["auroc"][6:].tolist()
    assert (figure.layout.shapes[0].y0, figure.layout.shapes[0].y1) == (table["chance_low"][0], table["chance_high"][0])


def test_quadrants_have_intervals_and_a_box_only_for_ten_answers_or_more(runs):
    figure, summary = plots.quadrants(runs[0]), evaluation.quadrant_summary(runs[0])
    [rates] = in_panel(figure, 1)
    np.testing.assert_allclose(rates.y + rates.error_y.array, summary["error_rate_high"])
    groups = in_panel(figure, 2)
    assert {(one.type, len(one.y) >= 10) for one in groups} == {("box", True), ("scatter", False)}
    assert sum(len(one.y) for one in groups) == summary["n"].sum()


def test_a_cosine_map_has_its_block_boxed_beside_the_tokens_named(published):
    table = stored.read(published)[0].of_run("cosine", "first")[""].assign(named_raw=0.25, named_tuned=0.75)
    table["in_tuned_block"] = table["layer"] == 5
    figure = flue.draw_cosine(table)
    assert [one.y[0] for one in in_panel(figure, 1)] == [0.25, 0.75] and in_panel(figure, 2)[0].type == "heatmap"
    assert [(shape.x0, shape.x1) for shape in figure.layout.shapes] == [(3.5, 5.5), (3.5, 5.5), (4.5, 5.5)]
    assert [one.type for one in flue.draw_cosine(table.assign(named_raw=np.nan, named_tuned=np.nan)).data] == [
        "heatmap"
    ]


def test_each_cosine_map_shares_a_row_with_its_own_curves(published):
    one = stored.read(published)[0].table("cosine", ["first"])
    shares = {"a": 0.5, "b": np.nan, "c": 0.5}
    table = pd.concat(one.assign(run=run, named_raw=share, named_tuned=np.nan) for run, share in shares.items())
    figure = flue.draw_cosine(table)
    assert [trace.type for trace in figure.data] == ["scatter", "heatmap", "scatter", "heatmap", "heatmap"]
    rows = [figure.layout[trace.yaxis.replace("y", "yaxis")].domain for trace in figure.data]
    assert rows[0] == rows[1] != rows[2] == rows[3]


def test_a_lens_of_some_layers_has_its_curve_and_a_block_with_gaps_has_no_other_layer_boxed(published):
    table = stored.read(published)[0].table("cosine", ["first"]).assign(in_block=[False, True, False] + [True] * 3)
    table = table.assign(named_raw=0.25, named_tuned=[np.nan] * 4 + [0.75, 1])
    figure = flue.draw_cosine(table)
    np.testing.assert_array_equal(in_panel(figure, 1)[1].y, table["named_tuned"])
    alone = plots.similarity_figure(np.eye(6), [1, 3, 4, 5])
    for shapes in (figure.layout.shapes[:2], figure.layout.shapes[2:], alone.layout.shapes):
        assert [(shape.x0, shape.x1) for shape in shapes] == [(0.5, 1.5), (2.5, 5.5)]
    assert all("layers 1, 3 to 5" in text for text in (flue.say_cosine(table, Look()), alone.layout.title.text))


def test_a_gradient_has_no_valley_to_count_and_makes_no_run_a_trial_of_variants(published):
    table = stored.read(published)[0].table("variants")
    table = table.assign(
        kind=["dud", "dud_gradient"] * 2, early_valley_high=-1, late_valley_high=-1, gap_high=[1, -1] * 2
    )
    said = "valleys are clear in both exact variants, and wrong answers lie clearly deeper in neither exact variant."
    assert said in variants.say_variants(table, Look())
    assert "valleys" not in variants.say_variants(table.assign(kind="dud_gradient"), Look())
    shown = numbers.of_several_duds(Numbers({"variants": table.assign(noise_ratio=1)}), "variants")
    assert shown["run"].unique().tolist() == [table["run"].iloc[-1]]


@pytest.mark.parametrize(
    ("large", "expected"),
    [
        ("dud_gradient", ["b dud", "b dud_noising", "b dud_gradient", "c dud_gradient"]),
        ("dud", ["b dud", "b dud_noising", "a dud", "c dud"]),
    ],
)
def test_every_model_and_direction_is_shown_on_data_that_they_share(large, expected):
    about = {"run": list("abc"), "model": list("SSL"), "dataset": list("xyy"), "given_answers": False}
    rows = [
        ("a", "dud"),
        ("a", "dud_gradient"),
        ("b", "dud"),
        ("b", "dud_noising"),
        ("b", "dud_gradient"),
        ("c", large),
    ]
    curves = pd.DataFrame(rows, columns=["run", "of"])
    curves["quantity"] = np.where(curves["of"] == "dud_gradient", dud.ESTIMATE, "")
    curves["direction"] = np.where(curves["of"] == "dud_noising", "corrupt", "restore")
    shown = numbers.duds_of_each_model(Numbers({"runs": pd.DataFrame(about), "restoration": curves}), "restoration")
    assert (shown["run"] + " " + shown["of"]).tolist() == expected


def test_they_are_published_first_and_no_table_shows_a_raw_name(published):
    sections = published_sections(stored.read(published)[0], Look(), everything=True)
    first = [item.name for item in next(iter(sections.values()))]
    assert first == ["restoration", "layer-auroc", "quadrants", "cosine", "dud-variants"]
    items = [item for own in sections.values() for item in own]
    assert not [item.title for item in items if item.title.endswith("?")]
    for table in (export.displayed(item.make(), Look()) for item in items if not item.draw):
        assert not re.findall(r"\w+_\w+|\b(?:True|False|auroc|low|high|mlp)\b", table.to_csv(index=False))


def test_an_interval_stands_beside_its_value_and_a_run_named_low_stays_a_column():
    table = pd.DataFrame({"method": ["dud"] * 2, "difference": 0.1, "low": [-0.2, np.nan], "high": 0.3})
    assert export.displayed(table, Look())["Difference"].tolist() == ["0.100 (-0.200 to 0.300)", "0.100"]
    assert list(export.displayed(table.drop(columns="difference"), Look())) == ["Method", "low", "high"]
