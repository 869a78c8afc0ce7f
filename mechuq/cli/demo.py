"""A tour of mechuq on one page, in the README's order. The examples are model-written."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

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
    "cosine_map": "FLUE: how often each layer names the model's token, and how alike they are. It mixes the box.",
}
MISLEADING, RIVAL = "I live in Milan. What is the capital of Italy?", "The capital of Italy is Rome."
SHARE, EDGES = 0.02, 30  # the circuit that is tested, and the part of it that is drawn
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
    loaded, steps = mechuq.load(model), enumerate(PARTS.values(), 1)

    def announce() -> None:
        number, title = next(steps)
        print(f"{number}/{len(PARTS)}: {title}.", flush=True)

    announce()
    trace = mechuq.trace(loaded, QUESTION)
    announce()
    sample = mechuq.sample_layers(loaded, QUESTION)
    announce()
    run = _reported_run(loaded, out, limit)
    announce()
    why = mechuq.explain(loaded, MISLEADING, rival=RIVAL)
    announce()
    circuit = _circuit(loaded, why)
    faithfulness = circuit.faithfulness(SHARE, random=1)
    announce()
    checked = _checked(None if model == MODEL else model)  # another model is also the reader, so none is downloaded

    view = render(
        Path(__file__).with_suffix(".html"),
        model=model,
        parts=PARTS,
        at_widths=_at_widths,
        question=QUESTION,
        trace=trace,
        sample=sample,
        methods=METHODS,
        answered=len(run),
        wrong=run.table["correct"].eq(False).sum(),
        figures={name: (partial(getattr(plots, name), run), caption) for name, caption in FIGURES.items()},
        misleading=MISLEADING,
        rival=RIVAL,
        why=why,
        explained=Markup(plots.explanation_html(why)),
        share=SHARE,
        faithfulness=faithfulness,
        graph=partial(circuit.plot, EDGES),
        edges=circuit.top(EDGES)[["sender", "receiver", "score"]],
        checked=Markup(checked),
    )
    write_page(page, "A tour of mechuq", view)
    return page


def _at_widths(plot: Callable[..., go.Figure]) -> list[go.Figure] | str:
    """The figure, and another for a phone if it is wide. Or else why there is none, such as too few right answers."""
    try:
        figure = plot()
    except MechuqError as error:
        return str(error)
    return [figure, plot(width=f"{_PHONE}px")] if figure.layout.width > _PHONE else [figure]


def _reported_run(model: mechuq.Model, out: Path, limit: int) -> mechuq.Run:
    settings = {"dud_gradient": {"probe": "linear"}}  # the report trains it many times, and an MLP would be slow
    decoding = {"max_new_tokens": 12}
    run = mechuq.run(model, "demo", out / "run", METHODS, settings=settings, limit=limit, decoding=decoding)
    mechuq.write_report(run, out / "report", formats=[])  # exporting figures is slow, and needs Chrome
    return run


def _circuit(model: mechuq.Model, why: mechuq.Explanation) -> mechuq.Circuit:
    text = "".join(why.prompt + why.tokens[: why.token])
    clean = mechuq.Marked(text, home="in Milan")
    corrupt = mechuq.Marked(text.replace("Milan", "Italy"), home="in Italy")
    return mechuq.circuit(model, clean, corrupt, mechuq.metrics.logit_difference(" Milan", " Rome"))


def _checked(reader: str | None) -> str:
    checker, examples = mechuq.Checker(reader), mechuq.read_examples(TO_CHECK)
    records, sources = checker.check_file(examples), [Source.of(example).text for example in examples]
    return plots.marked_answers(records, sources, notes=[checker.summary()])
