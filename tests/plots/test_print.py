"""Every figure is fit for print: at its width, with type that can be read, and no text cut off or overlapping."""

import re

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest

import mechuq
from mechuq import MechuqError, plots
from mechuq.drawing.look import DISPLAY_NAMES, Look, styled
from mechuq.plots import comparison, dud, export, stored
from mechuq.plots.contents import run_items, summary_items
from tests.browser import needs_browser
from tests.plots.texts import faults

LONG = "a_method_of_my_own_with_a_very_long_name"
NARROW = {"width": "7cm", "font": "DejaVu Sans", "names": {"second": "The second of two runs, with a long name"}}
SIZES = [{"width": "3.25in", "title": ""}, {"width": "5.5in", "height": "7in", "font_size": 10, "title": LONG * 3}]


def thirty_methods(runs):
    rng, methods = np.random.default_rng(0), [*list(DISPLAY_NAMES)[:29], LONG]
    table = pd.DataFrame([(run, method) for run in runs for method in methods], columns=["run", "method"])
    auroc, seconds = rng.uniform(0.45, 0.9, len(table)), rng.choice([0.41, 0.42, 0.43, 1.3, 16], len(table))
    intervals = {"auroc_low": auroc - 0.05, "auroc_high": auroc + 0.05}
    return table.assign(auroc=auroc, **intervals, seconds_per_answer=seconds, subset=seconds > 2)


@pytest.fixture(scope="module")
def figures(runs, published, model_of):
    numbers, narrow, model = stored.read(published)[0], Look.of_report(**NARROW), model_of("llama")
    found = {f"story {one.name}": one.draw(one.make(), narrow) for one in summary_items(numbers, narrow) if one.draw}
    found |= {one.name: one.draw(one.make()) for one in run_items(numbers, "first", Look()) if one.draw}
    found |= {
        "cases": dud.draw_cases(dud.cases_table(runs[0]), narrow),
        "thirty": comparison.draw_cost(thirty_methods(["one"])),
    }
    found["five runs"] = comparison.draw_ranking(thirty_methods(["squad", "triviaqa", LONG, "d", "e"]))
    trace = mechuq.trace(model, "Who?", answer="Ann", method="gradient")
    found |= {"trace": trace.plot(), "positions": plots.position_map(trace), "heads": plots.head_map(trace, **NARROW)}
    found |= {f"trace {style}": trace.plot(**style) for style in SIZES}
    found |= {f"leads {style}": plots.leads(runs, **style) for style in SIZES}
    for plot in (plots.layer_auroc, plots.quadrants, plots.cosine_map, plots.dud_variants):
        found[f"narrow {plot.__name__}"] = plot(runs, width="3.25in")
    found["narrow restoration"] = plots.restoration_curves(runs, width="3.25in")
    for by in ("layer", "position", "head", "neuron"):
        options = {"by": by, "method": "gradient"} | ({"sites": ["attn_out", "mlp_out"]} if by == "layer" else {})
        found[f"patch by {by}"] = mechuq.patch(
            model, "Who is it?", "Who is he?", lambda logits: logits[0, -1, 7], **options
        ).plot(height=2.8 if by == "neuron" else None)
    return found


@needs_browser
def test_no_text_is_cut_off_overlaps_or_is_too_small(figures):
    notes = [{"text": "here", "x": 0, "y": 0, "xref": "paper", "showarrow": False, "font_size": 8}] * 2
    broken = styled(go.Figure(), xaxis_title="a title that is too long for it " * 4, annotations=notes)
    found = faults(figures | {"broken": broken})
    assert {fault.partition(":")[0] for fault in found.pop("broken")} >= {"cut off", "overlap", "too small"}
    assert found == {}


def test_every_axis_with_labels_has_a_title(figures):
    axes = [(name, axis) for name, one in figures.items() for axis in [*one.select_xaxes(), *one.select_yaxes()]]
    bare = {name for name, axis in axes if False not in (axis.visible, axis.showticklabels) and not axis.title.text}
    assert all(name.endswith("restoration") for name in bare), "only there does a line of panels share a unit alone"


def test_a_figure_takes_one_column_or_two(figures):
    assert [figures[name].layout.width / 96 for name in ("thirty", "five runs")] == [3.25, 6.75]


@needs_browser
def test_an_exported_figure_has_the_size_title_and_type_that_were_asked_for(model_of):
    trace = mechuq.trace(model_of("llama"), "Who?", answer="Ann")
    figure = trace.plot(width="5.5in", height="10cm", title="Mine <b>", font_size=9)
    files = export.images({"one.pdf": figure, "one.svg": figure})
    points = re.search(rb"/MediaBox \[0 0 ([\d.]+) ([\d.]+)", files["one.pdf"]).groups()
    assert [float(side) / 72 for side in points] == pytest.approx([5.5, 10 / 2.54], abs=0.02)
    svg = files["one.svg"].decode()
    assert set(re.findall(r'class="[xy]\d?tick"><text[^>]*font-size: ([\d.]+)px', svg)) == {"12"}
    assert "Mine &#60;b&#62;" in svg and "Total effect" not in svg
    assert trace.plot(title="").layout.title.text is None


def test_another_height_leaves_the_room_between_panels(runs):
    def between(figure):
        inner = figure.layout.height - figure.layout.margin.t - figure.layout.margin.b
        return inner * (figure.layout.yaxis.domain[0] - figure.layout.yaxis2.domain[1])

    usual, tall = (plots.leads(runs, width=2.5, height=height) for height in (None, 9))
    assert tall.layout.height == 864 and between(tall) == pytest.approx(between(usual), abs=0.01)


@pytest.mark.parametrize("width", ["3.5in", 3.5, "8.89cm", "88.9 mm", "252pt", "336px"])
def test_a_width_has_any_unit(runs, width):
    assert plots.method_ranking(runs[0], width=width).layout.width == 336


@pytest.mark.parametrize(
    ("style", "message"),
    [
        *(({"width": width}, "A width is a length") for width in ("wide", "1in", "-3in", 420, "")),
        ({"height": "tall"}, "A height is a length"),
        ({"height": "1in", "title": LONG * 3}, "leaves no room"),
        ({"title": 3}, "A title is"),
        ({"font_size": "9"}, "A font size is"),
        ({"font_size": 14}, "needs a width of 3.9in"),
        ({"colour": "red"}, "not colour"),
        ({"font": "a;b"}, "A font is"),
        ({"names": ["dud"]}, "Display names"),
    ],
)
def test_a_bad_style_is_refused(runs, style, message):
    with pytest.raises(MechuqError, match=message):
        plots.method_ranking(runs[0], **style)


def test_the_cost_figure_credits_no_method_for_a_time_that_is_lower_by_noise():
    table = pd.DataFrame({"seconds_per_answer": [0.440, 0.441, 0.442, 0.9, 3], "auroc": [0.4, 0.7, 0.8, 0.75, 0.85]})
    assert comparison.unbeaten(table).tolist() == [False, False, True, False, True]
