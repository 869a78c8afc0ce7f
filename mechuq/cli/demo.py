"""A tour of mechuq on one page, in the README's order. The examples are model-written."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
from markupsafe import Markup

import mechuq
from mechuq import plots
from mechuq.drawing.pages import render, require_replaceable, write_page
from mechuq.errors import MechuqError
from mechuq.methods.source import Source

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = {
    "trace": "Trace an answer",
    "sample": "Sample its layers",
    "figures": "Draw the papers' figures",
    "explain": "Explain a wrong answer",
    "circuit": "Find its circuit",
    "check": "Check answers against their sources",
}
QUESTION = "Who wrote Hamlet?"
QUESTIONS = 50
METHODS = ["dud_gradient", "flue_mean", "sequence_probability", "length"]
FIGURES = {
    "restoration_curves": "DUD: what restoring each layer's attention or MLP gives back, in right and wrong answers.",
    "layer_auroc": "DUD: how well each layer's score alone tells wrong answers from right ones. 0.5 is guessing.",
    "quadrants": "DUD: how often an answer is wrong when its attention, its MLPs, both or neither are unusual.",
    "cosine_map": "FLUE: how alike the layers' outputs are. The box holds those that it mixes.",
}
WRONG = {"question": "What is the capital of Australia?", "answer": "Sydney", "rival": "Canberra"}
CLEAN = mechuq.Marked("The capital of Spain is", country="Spain")
CORRUPT = mechuq.Marked("The capital of Italy is", country="Italy")
COMPARED = (" Madrid", " Rome")
SHARE = 0.02
TO_CHECK = [
    {
        "id": "library",
        "question": "What should I know before I join the Harbour Library?",
        "context": [
            "The Harbour Library opened in 1998. It is closed on Mondays, and open until nine on Thursdays.",
            "Members may borrow eight books at a time, for three weeks. Children under twelve pay no fines.",
            "The maritime museum next door is run by volunteers. Its best known exhibit is a lifeboat from 1911.",
        ],
        "response": "You can borrow up to eight books at a time, and keep them for three weeks. The library is closed "
        "on Mondays. Membership costs 25 pounds a year, and includes free parking and access to online newspapers. "
        "Children under twelve do not pay fines.",
    },
    {
        "id": "cafe",
        "question": "Describe the cafe by the library.",
        "context": {"name": "Harbour Cafe", "stars": 4.5, "OutdoorSeating": False, "WiFi": "free", "TakeOut": True},
        "response": "Harbour Cafe is rated 4.5 stars. It has free WiFi and take-out. It also offers outdoor seating "
        "and live jazz.",
    },
]
_PHONE = 360  # pixels


def demo(out: Path, model: str = MODEL, limit: int = QUESTIONS) -> Path:
    """Write the page, with a run of `limit` questions and its report beside it. Returns the page's path."""
    out = Path(out).expanduser()
    require_replaceable(page := out / "index.html")
    loaded = mechuq.load(model)
    steps = [
        lambda: {"question": QUESTION, "trace": mechuq.trace(loaded, QUESTION)},
        lambda: {"sample": mechuq.sample_layers(loaded, QUESTION)},
        lambda: _figures(loaded, out, limit),
        lambda: _explained(loaded),
        lambda: _circuit(loaded),
        lambda: _checked(None if model == MODEL else model),  # another model is also the reader, so none is downloaded
    ]
    found: dict[str, Any] = {}
    for number, (title, step) in enumerate(zip(PARTS.values(), steps, strict=True), 1):
        print(f"{number}/{len(PARTS)}: {title}.", flush=True)
        found |= step()
    view = render(Path(__file__).with_suffix(".html"), model=model, parts=PARTS, at_widths=_at_widths, **found)
    write_page(page, "A tour of mechuq", view)
    return page


def _at_widths(plot: Callable[..., go.Figure]) -> list[go.Figure] | str:
    """The figure, and another for a phone if it is wide. Or else why there is none, such as too few right answers."""
    try:
        figure = plot()
    except MechuqError as error:
        return str(error)
    return [figure, plot(width=f"{_PHONE}px")] if figure.layout.width > _PHONE else [figure]


def _figures(model: mechuq.Model, out: Path, limit: int) -> dict[str, Any]:
    settings = {"dud_gradient": {"probe": "linear"}}  # the report trains it many times, and an MLP would be slow
    run = mechuq.run(
        model, "demo", out / "run", METHODS, settings=settings, limit=limit, decoding={"max_new_tokens": 12}
    )
    mechuq.write_report(run, out / "report", formats=[])  # exporting figures is slow, and needs Chrome
    figures = {name: (partial(getattr(plots, name), run), caption) for name, caption in FIGURES.items()}
    wrong = run.table["correct"].eq(False).sum()
    return {"methods": json.dumps(METHODS), "answered": len(run), "wrong": wrong, "figures": figures}


def _explained(model: mechuq.Model) -> dict[str, Any]:
    why = mechuq.explain(model, WRONG["question"], answer=WRONG["answer"], rival=WRONG["rival"])
    arguments = ", ".join(f'{name}="{text}"' for name, text in WRONG.items())
    return {"explain_arguments": arguments, "rival": WRONG["rival"], "explained": Markup(plots.explanation_html(why))}


def _circuit(model: mechuq.Model) -> dict[str, Any]:
    found = mechuq.circuit(model, CLEAN, CORRUPT, mechuq.metrics.logit_difference(*COMPARED))
    about = {"clean": CLEAN, "corrupt": CORRUPT, "compared": ", ".join(map(json.dumps, COMPARED)), "share": SHARE}
    return about | {"circuit": found, "faithfulness": found.faithfulness(SHARE, random=1)}


def _checked(reader: str | None) -> dict[str, Any]:
    checker, examples = mechuq.Checker(reader), mechuq.read_examples(TO_CHECK)
    records, sources = checker.check_file(examples), [Source.of(example).text for example in examples]
    return {"checked": Markup(plots.marked_answers(records, sources, notes=[checker.summary()]))}
