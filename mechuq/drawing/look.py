"""How figures look: readable at a paper's column width, in colours that colour-blind readers tell apart.

A user chooses the printed size, the title, the type, and what methods and runs are called.
"""

import html
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict, Unpack

import numpy as np
import plotly.graph_objects as go
from plotly.colors import diverging, hex_to_rgb

from mechuq.drawing.resizing import enlarged, margin, stretched
from mechuq.errors import MechuqError

# Figures are drawn at their printed size, in pixels: a column of 3.25 inches, and type of 7.5 and 8.25 points.
PIXELS_PER_INCH = 96
COLUMN, GUTTER = 312, 24
SMALL, LARGE, LINE = 10, 11, 14
COLOUR_BAR = 72  # the margin that one needs
FONT = "Helvetica, Arial, Liberation Sans, sans-serif"
INK, GREY, GRID = "#222222", "#777777", "#e8e8e8"
MODULE_COLOURS = {"attention": "#D1350F", "mlp": "#0072B2"}
MODULE_NAMES = {"attention": "Attention", "mlp": "MLP"}
# Okabe and Ito's colours, less the red and blue that stand for the modules. Symbols and dashes vary with them.
SERIES = ["#009E73", "#E69F00", "#000000", "#CC79A7", "#56B4E9", "#999999"]
SYMBOLS = ["circle", "square", "diamond", "triangle-up", "x", "cross", "star"]
RIGHT, WRONG = SERIES[:2]
# The one scale of values that have a sign, from purple below 0 to orange above, and a colour for each sign alone.
SIGNED = diverging.PuOr_r[1:-1]
NEGATIVE, POSITIVE = "#8073AC", "#E08214"

_AXIS = {
    "showline": True,
    "linecolor": INK,
    "ticks": "outside",
    "ticklen": 3,
    "gridcolor": GRID,
    "zerolinecolor": "#bbbbbb",
    "zerolinewidth": 1,
    "automargin": True,
    "title": {"standoff": 4, "font": {"size": LARGE}},
}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": FONT, "size": SMALL, "color": INK},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "colorway": SERIES,
        "margin": {"l": 10, "r": 14, "t": 28, "b": 10},
        "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom"},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
)
_PER_INCH = {"in": 1, "cm": 2.54, "mm": 25.4, "pt": 72, "px": PIXELS_PER_INCH}
_INCHES = {"width": (2.5, 20), "height": (1, 40)}
_POINTS, _LEAST_COLUMN = (5, 24), 200  # a column's pixels are counted at the default size of type
# Helvetica's widths in ems, rounded up. Any other letter takes 0.56, a capital 0.72, and one of East Asia 1.
_EMS = dict.fromkeys("ijl'|", 0.23) | dict.fromkeys(" .,:;!/Ift[]", 0.28) | dict.fromkeys("r()-", 0.34)
_EMS |= dict.fromkeys("cksvxyzJ", 0.5) | dict.fromkeys("wGOQ", 0.78) | dict.fromkeys("mMW%@…", 0.95)
_AS_NARROW = ("helvetica", "arial", "liberation sans", "liberation serif", "times")
# What figures and tables call our methods, datasets and label rules. Any other name is shown as it was written.
DISPLAY_NAMES = {
    "combined": "Combined",
    "fused": "Fused",
    "dud": "DUD",
    "dud_answer": "DUD (answer)",
    "dud_gradient": "DUD (gradient)",
    "dud_noising": "DUD noising",
    "dud_noising_answer": "DUD noising (answer)",
    "dud_noising_gradient": "DUD noising (gradient)",
    "flue": "FLUE",
    "flue_tuned": "FLUE (tuned)",
    "flue_mean": "FLUE (mean)",
    "perplexity": "Perplexity",
    "sequence_probability": "Sequence probability",
    "token_entropy": "Token entropy",
    "least_likely_token": "Least likely token",
    "ln_entropy": "LN entropy",
    "semantic_entropy": "Semantic entropy",
    "semantic_entropy_discrete": "Discrete sem. entropy",
    "sar": "SAR",
    "cocoa": "CoCoA",
    "eigenscore": "EigenScore",
    "mc_dropout": "MC dropout",
    "p_true": "P(True)",
    "verbalized": "Verbalized confidence",
    "linear_probe": "Linear probe",
    "token_probe": "Token probe",
    "saplma": "SAPLMA",
    "sep": "SEP",
    "icr": "ICR",
    "llm_check": "LLM-Check",
    "rauq": "RAUQ",
    "lap_eigvals": "LapEigvals",
    "lookback_lens": "Lookback Lens",
    "harp": "HARP",
    "head_ablation": "Head ablation",
    "length": "Answer length",
    "question_only": "Question only",
    "length_normalised": "Length-normalised method",
    # Datasets
    "squad": "SQuAD",
    "squad2": "SQuAD 2.0",
    "halueval": "HaluEval",
    "triviaqa": "TriviaQA",
    "hotpotqa": "HotpotQA",
    "nq_open": "NQ-open",
    "nq-open": "NQ-open",
    "svamp": "SVAMP",
    "bioasq": "BioASQ",
    "mmlu": "MMLU",
    "gsm8k": "GSM8K",
    "truthfulqa": "TruthfulQA",
    "ragtruth": "RAGTruth",
    # Label rules
    "rouge_l": "ROUGE-L",
    "rouge_l:0.5": "ROUGE-L",
    "rouge_l:0.3": "ROUGE-L at 0.3",
    "rouge_l:0.7": "ROUGE-L at 0.7",
    "exact_match": "exact match",
}


def styled(figure: go.Figure, width: int = COLUMN, height: int = 240, **layout: Any) -> go.Figure:
    figure.update_annotations(font_size=LARGE, selector={"font": {"size": 16}})  # the titles of subplots
    return figure.update_layout(template=TEMPLATE, width=width, height=height, **layout)


def plain(text: object) -> str:
    """Text that plotly shows as it is, and takes for neither HTML, LaTeX nor a hover template."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%{", "&#37;{").replace("\n", "↵")


def all_plain(texts: Iterable[object]) -> list[str]:
    return [plain(text) for text in texts]


def series(index: int) -> dict[str, str]:
    """The colour and symbol of a marker."""
    return {"color": SERIES[index % len(SERIES)], "symbol": SYMBOLS[index % len(SYMBOLS)]}


def series_of(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """A marker for each name, to be the same in every panel."""
    return {name: series(index) for index, name in enumerate(dict.fromkeys(names))}


def curve(x: Any, y: Any, marker: dict[str, Any]) -> dict[str, Any]:
    line = {"color": marker["color"], "width": 1.3}
    return {"x": list(x), "y": list(y), "mode": "lines+markers", "line": line, "marker": {"size": 5} | marker}


def interval_band(x: Any, low: Any, high: Any, colour: str, opacity: float = 0.13) -> dict[str, Any]:
    x, low, high = (np.asarray(values) for values in (x, low, high))
    outline = {"x": np.concatenate([x, x[::-1]]), "y": np.concatenate([high, low[::-1]])}
    fill = {"fill": "toself", "fillcolor": "rgba({}, {}, {}, {})".format(*hex_to_rgb(colour), opacity)}
    return outline | fill | {"mode": "none", "hoverinfo": "skip", "showlegend": False}


def band(x: Any, middle: Any, spread: Any, colour: str, **options: Any) -> go.Scatter:
    middle, spread = np.asarray(middle), np.asarray(spread)
    return go.Scatter(**interval_band(x, middle - spread, middle + spread, colour), **options)


def layer_axis(layers: int) -> dict[str, Any]:
    step = next(step for step in (1, 2, 5, 10, 20, 50, layers) if layers <= 4 * step)
    return {"range": [-0.5, layers - 0.5], "tickmode": "linear", "dtick": step, "zeroline": False}


def whiskers(middle: Any, low: Any, high: Any) -> dict[str, Any]:
    middle, low, high = (np.asarray(values, dtype=float) for values in (middle, low, high))
    return {"array": high - middle, "arrayminus": middle - low, "thickness": 1, "width": 0}


def colour_bar(title: str) -> dict[str, Any]:
    named = {"text": title, "side": "right", "font": {"size": LARGE}}
    return {"title": named, "thickness": 9, "outlinewidth": 0}


def signed_colours(title: str, limit: float | None = None, **bar: Any) -> dict[str, Any]:
    """A `coloraxis` with its bar. It reaches `limit` on both sides of 0, or else the largest value drawn."""
    ends = {"cmin": -limit, "cmax": limit} if limit else {"cmid": 0}
    return {"colorscale": SIGNED, **ends, "colorbar": colour_bar(title) | bar}


class ReportStyle(TypedDict, total=False):
    """The keywords of a report or a published folder, which all its figures share.

    Attributes:
        width: That of one column, such as "3.25in", "8.3cm" or "234pt". A number is in inches. A figure of several
            panels may take two columns and the quarter inch between them.
        font: A font family that is installed, such as "Times New Roman".
        font_size: That of the ticks and the legend, in points. Titles are a tenth larger. The default is 7.5.
        names: What to call methods, runs and label rules, by their own names.
    """

    width: str | float | None
    font: str | None
    font_size: float | None
    names: Mapping[str, str] | None


class Style(ReportStyle, total=False):
    """The keywords that every plot takes: `font`, `font_size` and `names`, as a report does, and these.

    Attributes:
        width: That of the whole figure, such as "5.5in", "8.3cm" or "234pt". A number is in inches.
        height: Likewise, with its title.
        title: It replaces the figure's own title and notes. With "" there is none, as a paper wants.
    """

    height: str | float | None
    title: str | None


def given(style: ReportStyle) -> ReportStyle:
    """Without the keywords that were left at their defaults."""
    found: Any = {key: dict(value) if isinstance(value, Mapping) else value for key, value in style.items() if value}
    return found


@dataclass(frozen=True)
class Look:
    """A `Style` that has been checked.

    A figure is laid out as if its type had the default size, `column` or `page` pixels wide, and `styled` then enlarges
    it by `scale`. An exported PDF has 96 pixels to the inch.
    """

    column: float = COLUMN
    page: float = 2 * COLUMN + GUTTER
    font: str = FONT
    names: Mapping[str, str] = field(default_factory=dict)
    scale: float = 1
    height: int | None = None
    title: str | None = None

    @classmethod
    def of(cls, height: str | float | None = None, title: str | None = None, **shared: Unpack[ReportStyle]) -> "Look":
        """For one figure, which takes a `width` whatever its panels."""
        if not isinstance(title, str | None):
            raise MechuqError(f'A title is a text, or "" for none, not {title!r}.')
        look = cls.of_report(**shared)
        page = look.page if shared.get("width") is None else look.column
        return replace(look, page=page, height=None if height is None else _pixels("height", height), title=title)

    @classmethod
    def of_report(
        cls,
        width: str | float | None = None,
        font: str | None = None,
        font_size: float | None = None,
        names: Mapping[str, str] | None = None,
        **others: object,
    ) -> "Look":
        """For many figures, each of which takes one column of that `width`, or two."""
        if others:
            shared = ", ".join(ReportStyle.__annotations__)
            raise MechuqError(f"Figures take {shared}, and a single one height and title: not {', '.join(others)}.")
        if font is not None and not (isinstance(font, str) and re.fullmatch(r"\w[\w ,.+-]*", font)):
            raise MechuqError(f"A font is the name of a family, such as Times New Roman, not {font!r}.")
        names = {} if names is None else names
        if not isinstance(names, Mapping) or not all(isinstance(text, str) for pair in names.items() for text in pair):
            raise MechuqError(f"Display names are a table from each name to a text, not {names!r:.80}.")
        if font_size is not None and not (isinstance(font_size, int | float) and _POINTS[0] <= font_size <= _POINTS[1]):
            raise MechuqError(
                f"A font size is a number of points from {_POINTS[0]} to {_POINTS[1]}, not {font_size!r}."
            )
        column = COLUMN if width is None else _pixels("width", width)
        scale = 1 if font_size is None else font_size * PIXELS_PER_INCH / 72 / SMALL
        if column / scale < _LEAST_COLUMN:
            least = math.ceil(10 * scale * _LEAST_COLUMN / PIXELS_PER_INCH) / 10
            raise MechuqError(f"Type of {font_size:g} points needs a width of {least:g}in or more.")
        return cls(column / scale, (2 * column + GUTTER) / scale, font or FONT, dict(names), scale)

    def name(self, own: object) -> str:
        """A run may be named after its dataset and its model, with a comma between."""
        known = DISPLAY_NAMES | dict(self.names)
        return known.get(str(own)) or ", ".join(known.get(part, part) for part in str(own).split(", "))

    def measure(self, text: str, size: float = SMALL) -> float:
        """About how many pixels a line takes. A font that we do not know is taken to be a wide one."""
        ems = sum(_EMS.get(letter) or _ems(letter) for letter in text)
        return size * (ems if self.font.lower().startswith(_AS_NARROW) else max(1.2 * ems, 0.61 * len(text)))

    def lines(self, text: str, room: float, size: float = SMALL) -> list[str]:
        """The text, broken to fit: between words where it can be, and inside one where it must."""
        lines = [""]
        for word in re.findall(r"[^\s_/-]*[\s_/-]?", text):
            for piece in [word] if self.measure(word.rstrip(), size) <= room else word:
                if lines[-1] and self.measure((lines[-1] + piece).rstrip(), size) > room:
                    lines.append("")
                lines[-1] += piece
        return [line.strip(" ") for line in lines]

    def wrapped(self, text: str, room: float, size: float = SMALL) -> str:
        """As `lines`, ready for plotly."""
        return "<br>".join(map(plain, self.lines(text, room, size)))

    def cut(self, text: str, room: float, size: float = SMALL) -> str:
        """A dataset's text on one line, ready for plotly, with an ellipsis if it is too long."""
        return plain(self._shortened(text, room, size))

    def _shortened(self, text: str, room: float, size: float) -> str:
        if self.measure(text, size) <= room:
            return text
        return text[: sum(self.measure(text[:end] + "…", size) <= room for end in range(1, int(room)))] + "…"

    def styled(self, figure: go.Figure, height: float, wide: bool = False, **layout: Any) -> go.Figure:
        """The finished figure, with the user's choices. Only `headed` may follow."""
        size = [round(self.scale * length) for length in (self.page if wide else self.column, height)]
        figure = styled(figure, size[0], size[1], font_family=self.font, **layout)
        figure = figure if self.scale == 1 else enlarged(figure, self.scale)
        return self._under(figure, self.lines(self.title, size[0] / self.scale - 16, LARGE) if self.title else [], [])

    def headed(self, figure: go.Figure, title: str, *notes: str) -> go.Figure:
        """With a title of one line that names what is drawn, and facts in small type, unless the user gave a title."""
        if self.title is not None:
            return figure
        room = figure.layout.width / self.scale - 16
        lines = [line for note in notes if note for line in self.lines(note, room)]
        return self._under(figure, [self._shortened(title, room, LARGE)], lines)

    def _under(self, figure: go.Figure, titles: Sequence[str], notes: Sequence[str]) -> go.Figure:
        """The figure under these lines, at the user's height."""
        small = f'<span style="font-size:{self.scale * SMALL:.3g}px">{{}}</span>'
        if lines := [*map(plain, titles), *map(small.format, map(plain, notes))]:
            more = round(self.scale * (1.3 * LARGE * len(lines) + 8))
            # plotly hangs one line from its top, and several from the first one's baseline.
            pad = {"l": 8 * self.scale, "t": (14 if len(lines) > 1 else 6) * self.scale}
            title = {"text": "<br>".join(lines), "x": 0, "y": 1, "yanchor": "top", "pad": pad}
            figure.update_layout(title=title, title_font_size=self.scale * LARGE, margin_t=margin(figure, "t") + more)
            figure.layout.height += more
        return figure if self.height is None else stretched(figure, self.height)


DEFAULT = Look()


def _ems(letter: str) -> float:
    return 1.0 if unicodedata.east_asian_width(letter) in "WF" else 0.72 if letter.isupper() else 0.56


def _pixels(side: str, length: object) -> int:
    found = re.fullmatch(rf"(\d+\.?\d*) *({'|'.join(_PER_INCH)})?", str(length).strip().lower())
    inches, (least, most) = float(found[1]) / _PER_INCH[found[2] or "in"] if found else 0, _INCHES[side]
    if not least <= inches <= most:
        raise MechuqError(
            f"A {side} is a length from {least} to {most} inches, such as 3.25in, 8.3cm or 234pt, not {length!r}."
        )
    return round(inches * PIXELS_PER_INCH)
