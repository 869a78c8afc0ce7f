"""A grid of panels, laid out in pixels from the text that it has to hold, so that none is cut off or overlaps."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import GREY, LARGE, LINE, SMALL, Look, plain

# Pixels: of an axis's ticks, of the numbers beside them, and of a legend's row and of the symbol of its entries.
_TICKS, _NUMBERS, _LEGEND_ROW, _LEGEND_SYMBOL = 8, 28, 19, 46
SHADE = 0.14
_EDGE = 14  # half of the last number on an axis


class Panels:
    """As many panels side by side as are `narrowest` wide, in one column of a paper if they all fit, or else in two.

    Only the first of each line has labels at its left, which take `left` pixels, unless each has its `own_y`. A colour
    bar takes the `right`. With `headings`, the panels come in as many equal groups, each under its heading.
    """

    def __init__(
        self,
        look: Look,
        titles: Sequence[str],
        narrowest: float = 120,
        left: float = _NUMBERS,
        right: float = _EDGE,
        gap: float = 24,
        most_across: int = 4,
        own_y: bool = False,
        headings: Sequence[str] = (),
    ) -> None:
        self.look, self.titles, self.right, self.gap = look, titles, right, gap
        self.left, self.own_y = left + _TICKS + LINE + 4, own_y
        self.group = len(titles) // len(headings) if headings else 1
        self.headings = {self.group * index: text for index, text in enumerate(headings) if text}

        def fitting(width: float) -> int:
            return int((width - self.left - right + gap) // (narrowest + gap))

        self.is_wide = fitting(look.column) < min(len(titles), most_across)
        self.width = look.page if self.is_wide else look.column
        across = math.ceil(len(titles) / math.ceil(len(titles) / max(1, min(most_across, fitting(self.width)))))
        self.across = max(some for some in range(1, across + 1) if not (some % self.group and self.group % some))
        self.down = math.ceil(len(titles) / self.across)
        self.panel_width = (self.width - self.left - right + gap) / self.across - gap
        self.xs: list[dict[str, Any]] = [{} for _ in titles]
        self.ys: list[dict[str, Any]] = [{} for _ in titles]
        self._traces: list[dict[str, Any]] = []
        self._shapes: list[dict[str, Any]] = []
        self._legend: dict[str, None] = {}
        self._keys: dict[int, str] = {}

    @property
    def lines(self) -> list[range]:
        """The panels that stand side by side."""
        return [range(at, min(at + self.across, len(self.titles))) for at in range(0, len(self.titles), self.across)]

    def add(self, panel: int, name: str | None = None, /, **trace: Any) -> None:
        """A scatter trace, unless it has another `type`. A `name` is in the legend once, and stands for every panel."""
        shown = name and self.look.wrapped(name, self.width - self.right - _LEGEND_SYMBOL)
        legend = {"name": shown or "", "legendgroup": shown, "showlegend": bool(name) and name not in self._legend}
        self._traces.append({"type": "scatter"} | legend | trace | _axes(panel, "xaxis", "yaxis"))
        self._legend |= {name: None} if name else {}

    def key_over(self, panel: int, entries: Mapping[str, tuple[str, str]]) -> None:
        """A legend of this panel alone, under its title. Each name has a colour, and a character for its symbol."""
        keys = (f'<span style="color:{colour}">{sign}</span> {plain(name)}' for name, (colour, sign) in entries.items())
        self._keys[panel] = "   ".join(keys)

    def shape(self, panel: int, **shape: Any) -> None:
        """It spans the panel in a direction for which it has no ends."""
        refs = _axes(panel, "xref", "yref")
        for axis in "xy":
            if f"{axis}0" not in shape:
                shape |= {f"{axis}0": 0, f"{axis}1": 1}
                refs[f"{axis}ref"] += " domain"
        self._shapes.append(shape | refs)

    def shade(self, panel: int, colour: str = GREY, **ends: float) -> None:
        """A pale stretch, behind what is drawn."""
        self.shape(panel, type="rect", fillcolor=colour, opacity=SHADE, line={"width": 0}, layer="below", **ends)

    def guide(self, panel: int, **ends: float) -> None:
        """A dashed line, such as that of chance."""
        self.shape(panel, type="line", line={"color": GREY, "dash": "3px,3px", "width": 1}, layer="below", **ends)

    def figure(
        self,
        x_title: str | Sequence[str],
        y_title: str | Sequence[str],
        height: float | Sequence[float] | None = None,
        below: float = LINE,
        **layout: Any,
    ) -> go.Figure:
        """`height` is that of a panel, or of each line of them. `below` is that of the labels under one."""
        look, count = self.look, len(self.titles)
        heights = np.broadcast_to(np.clip(0.7 * self.panel_width, 110, 240) if height is None else height, self.down)
        x_titles, y_titles = ([text] * count if isinstance(text, str) else text for text in (x_title, y_title))
        room = self.panel_width + min(self.gap - 6, 2 * self.right)
        titles = ["<br>".join(look.wrapped(part, room, LARGE) for part in text.split("\n")) for text in self.titles]
        titles = ["<br>".join(filter(None, [text, self._keys.get(panel)])) for panel, text in enumerate(titles)]
        group_room = min(self.group, self.across) * (self.panel_width + self.gap) - self.gap
        headings = {panel: look.wrapped(text, 0.9 * group_room, LARGE) for panel, text in self.headings.items()}
        x_titles = [look.wrapped(text, room, LARGE) for text in x_titles]
        of_titles = [max(_height(titles[panel]) for panel in line) for line in self.lines]
        of_headings = [max(_height(headings.get(panel, "")) for panel in line) for line in self.lines]
        overs = [own + 6 + (more and more + 4) for own, more in zip(of_titles, of_headings, strict=True)]
        unders = [max(_height(x_titles[panel]) for panel in line) + below + _TICKS + 8 for line in self.lines]
        inner_width = self.width - self.left - self.right
        inner_height = sum(heights) + sum(overs[1:]) + sum(unders[:-1])

        notes, top = [], inner_height
        for number, line in enumerate(self.lines):
            y_domain = np.clip([(top - heights[number]) / inner_height, top / inner_height], 0, 1).tolist()
            for place, panel in enumerate(line):
                start, refs = place * (self.panel_width + self.gap), _axes(panel, "x", "y")
                x_domain = [start / inner_width, min(1, (start + self.panel_width) / inner_width)]
                x = {"title": {"text": x_titles[panel]}, "tickangle": 0} | self._ticks(self.xs[panel])
                y: dict[str, Any] = {"showticklabels": False, "ticks": ""}
                if place == 0 or self.own_y:
                    y = {"title": {"text": look.wrapped(y_titles[panel], heights[number] + 50, LARGE)}}
                layout[f"xaxis{refs['x'][1:]}"] = {"domain": x_domain, "anchor": refs["y"]} | x | self.xs[panel]
                layout[f"yaxis{refs['y'][1:]}"] = {"domain": y_domain, "anchor": refs["x"]} | y | self.ys[panel]
                notes += [_title(titles[panel], sum(x_domain) / 2, y_domain[1])] if titles[panel] else []
                if panel in headings:
                    beside = {"xanchor": "left", "align": "left", "yshift": of_titles[number] + 1}
                    notes.append(_title(f"<b>{headings[panel]}</b>", x_domain[0], y_domain[1]) | beside)
            top -= heights[number] + unders[number] + overs[(number + 1) % self.down]

        margin = {"l": self.left, "r": self.right, "t": overs[0] + self._legend_height(), "b": unders[-1]}
        corner = {"x": (4 - self.left) / inner_width, "xanchor": "left", "y": 1 + (overs[0] - 2) / inner_height}
        legend = corner | {"tracegroupgap": 0, "traceorder": "normal"}
        layout |= {"annotations": notes, "shapes": self._shapes, "margin": margin, "legend": legend}
        figure = go.Figure(self._traces, layout | {"showlegend": bool(self._legend)})
        return look.styled(figure, math.ceil(inner_height + margin["t"] + margin["b"]), self.is_wide)

    def share_y(self, values: Iterable[float], **axis: Any) -> None:
        """One scale for all panels, which holds these values."""
        for own in self.ys:
            own |= {"range": padded(values), "nticks": 7} | axis

    def log_axis(self, values: Iterable[float], ticks: Iterable[float]) -> dict[str, Any]:
        """An x axis that holds the values, with those of the ticks for which it has room."""
        low, high = padded(np.log10(list(values)), 0.08)
        kept, free_from = {}, -math.inf
        for tick in sorted(tick for tick in ticks if low <= math.log10(tick) <= high):
            text = f"{float(f'{tick:.3g}'):g}"
            at, half = self.panel_width * (math.log10(tick) - low) / (high - low), self.look.measure(text) / 2 + 2
            if at - half >= free_from:
                kept[tick], free_from = text, at + half
        return {"type": "log", "range": [low, high], "tickvals": list(kept), "ticktext": list(kept.values())}

    def _ticks(self, axis: dict[str, Any]) -> dict[str, Any]:
        """The finest round step whose numbers have room. plotly's own choice may leave a narrow panel with one."""
        if "range" not in axis or axis.keys() & {"tickvals", "dtick"}:
            return {} if "range" in axis else {"nticks": max(2, int(self.panel_width // 34))}
        low, high = axis["range"]
        power = math.floor(math.log10(high - low))
        for step in (digit * 10.0**exponent for exponent in (power - 1, power, power + 1) for digit in (1, 2, 5)):
            numbers = [f"{step * count:g}" for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
            widest = max((self.look.measure(text.replace("-", "−")) for text in numbers), default=0)
            if self.panel_width * step / (high - low) >= max(widest + 6, self.panel_width / 8):
                break
        return {"tickmode": "linear", "tick0": 0, "dtick": step}

    def _legend_height(self) -> float:
        """plotly puts the entries in one row if they fit, and otherwise in columns as wide as the widest."""
        if not self._legend:
            return 0
        room = self.width - self.right
        entries = [self.look.lines(name, room - _LEGEND_SYMBOL) for name in self._legend]
        widths = [max(map(self.look.measure, lines)) + _LEGEND_SYMBOL for lines in entries]
        rows = 1 if sum(widths) <= room else math.ceil(len(widths) / max(1, room // max(widths)))
        return rows * max(_LEGEND_ROW, 1.3 * SMALL * max(map(len, entries)) + 3) + 10


def padded(values: Iterable[float], share: float = 0.05) -> list[float]:
    """The range of the values that are not missing, and a little more."""
    present = pd.Series(np.ravel(values), dtype=float).dropna()  # type: ignore[call-overload]
    low, high = (present.min(), present.max()) if len(present) else (0, 1)
    margin = share * (high - low) or 0.1
    return [float(low - margin), float(high + margin)]


def _axes(panel: int, x: str, y: str) -> dict[str, str]:
    number = panel + 1 if panel else ""
    return {x: f"x{number}", y: f"y{number}"}


def _height(text: str) -> float:
    return LINE * (1 + text.count("<br>")) if text else 0


def _title(text: str, x: float, y: float) -> dict[str, Any]:
    place = {"x": x, "y": y, "xref": "paper", "yref": "paper", "xanchor": "center", "yanchor": "bottom"}
    return {"text": text, "showarrow": False, "font": {"size": LARGE}} | place
