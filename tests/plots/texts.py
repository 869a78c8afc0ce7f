"""Where a real browser puts every text of some figures, and what is wrong with that."""

import json
from itertools import combinations

from playwright.sync_api import sync_playwright
from plotly.offline import get_plotlyjs

from tests.browser import CHROMIUM

_MEASURE = """async (figure) => {
  const holder = document.body.appendChild(document.createElement("div"));
  await Plotly.newPlot(holder, figure.data, figure.layout, { staticPlot: true });
  const page = holder.querySelector(".main-svg").getBoundingClientRect();
  const texts = [...holder.querySelectorAll("text")].filter((text) => text.textContent.trim()).flatMap((text) => {
    const box = text.getBoundingClientRect(), style = getComputedStyle(text);
    const small = text.querySelector("[style*='font-size:70%']") ? 0.7 : 1;
    const place = [box.left - page.left, box.top - page.top, box.right - page.left, box.bottom - page.top];
    const points = 0.75 * small * parseFloat(style.fontSize);
    return box.width && style.opacity !== "0" ? [[text.textContent, points, place]] : [];
  });
  const scrolls = [...holder.querySelectorAll(".scrollbar")].some((bar) => bar.getAttribute("height") > 0);
  holder.remove();
  return { texts, scrolls, width: page.width, height: page.height };
}"""
# A text's box is a whole line high, so it reaches this far beyond its ink, in pixels.
_SLACK = 1.5
SMALLEST_POINTS = 7


def faults(figures):
    """For each figure by name, the texts that are cut off, overlap or are too small. Sound figures are left out."""
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=CHROMIUM).new_context(offline=True).new_page()
        tab.add_script_tag(content=get_plotlyjs())
        drawn = {name: tab.evaluate(_MEASURE, json.loads(figure.to_json())) for name, figure in figures.items()}
    return {name: found for name, measured in drawn.items() if (found := list(_faults(**measured)))}


def _faults(texts, scrolls, width, height):
    if scrolls:
        yield "the legend scrolls"
    for text, points, (left, top, right, bottom) in texts:
        if min(left, top, width - right, height - bottom) < -_SLACK / 2:
            yield f"cut off: {text}"
        if points < SMALLEST_POINTS:
            yield f"too small: {text}"
    for (one, _, a), (other, _, b) in combinations(texts, 2):
        if min(min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])) > _SLACK:
            yield f"overlap: {one} | {other}"
