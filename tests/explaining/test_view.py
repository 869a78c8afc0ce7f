"""`explain`'s view in a browser, its static form, and its figure."""

import re
from base64 import b64decode
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import mechuq
from mechuq import MechuqError
from mechuq.explaining.figure import explanation_figure
from tests.browser import at_both_widths, is_on_screen, is_phone, needs_browser, press, scrolls_sideways
from tests.plots.texts import faults

QUESTION, CONTEXT, ANSWER = "Who wrote it?", "Ada <b>wrote</b> it. Bob read it.", "It is Ada"
LAYERS, HEADS = 30, 9


@pytest.fixture(scope="module")
def found(model_of):
    """With maps of a real model's size, and a layer that has no heads."""
    small = mechuq.explain(model_of("llama"), QUESTION, CONTEXT, ANSWER)
    count, generator = len(small.tokens), torch.Generator().manual_seed(0)

    def drawn(*shape):
        return torch.randn(*shape, generator=generator)

    length = len(small.prompt) + count - 1
    is_later = torch.arange(length) >= len(small.prompt) + torch.arange(count)[:, None]
    scores = (4 * drawn(LAYERS, HEADS, count, length)).masked_fill(is_later, -torch.inf)
    heads = {"heads": drawn(LAYERS, HEADS, count), "direct_heads": 3 * drawn(LAYERS, HEADS, count)}
    heads["attention"] = scores.softmax(-1)
    for values in heads.values():
        values[1] = torch.nan
    layers = {"layers": drawn(2, 2, LAYERS, count), "direct_layers": drawn(2, LAYERS, count)}
    layers["layers"][:, 1, 0] = 50
    return replace(small, **heads, **layers, lens=-drawn(LAYERS, count).abs(), lens_tokens=LAYERS * [small.tokens])


def numbers(element):
    return [float(text.replace("−", "-")) for text in re.findall(r"[+−]\d+\.\d+", element.inner_text())]


def near(*values):
    return pytest.approx([float(value) for value in values], abs=0.006)


def is_orange(colour):
    red, _, blue = bytes.fromhex(colour[1:]) if colour.startswith("#") else map(int, re.findall(r"\d+", colour))
    return red > blue


@needs_browser
def test_every_value_can_be_reached_by_touch_and_by_key(found, tmp_path):
    found.save(path := tmp_path / "why.html")
    with at_both_widths(path) as tabs:
        for tab in tabs:
            assert CONTEXT in tab.inner_text(".prompt") and not tab.locator(".prompt b, img").count()
            for token in (0, 2):
                press(tab.locator(".token").nth(token))
                check_the_heads(tab, found, token)
            check_the_rest(tab, found, 2)
            assert not scrolls_sideways(tab)
            assert tab.locator(".map").evaluate_all("(maps) => maps.every((map) => map.scrollWidth <= map.clientWidth)")
            total, direct = (tab.locator(f".heads .{kind}").bounding_box() for kind in ("total", "direct"))
            assert (total["y"] == direct["y"]) != is_phone(tab)
        tab.set_content(2 * found._repr_html_())  # as two outputs of a notebook
        assert tab.locator(".heads .total .cell").count() == 2 * LAYERS * HEADS


def check_the_heads(tab, found, token):
    readout, total = tab.locator(".heads .readout"), found.heads[..., token].nan_to_num()
    press(tab.locator(".heads .total .cell").nth(3 * LAYERS + 20))
    assert is_on_screen(readout) and "Head 20.3" in readout.inner_text()
    tab.keyboard.press("ArrowRight")
    tab.keyboard.press("ArrowDown")
    assert numbers(readout) == near(total[21, 4], -found.direct_heads[21, 4, token])
    share, position = found.attention[21, 4, token].max(0)
    assert f"{found.prompt[position]}{share:.0%}".replace("\n", "↵") in readout.locator("mark").all_text_contents()

    press(tab.locator(".strongest button").first)
    assert numbers(readout)[:1] == near(total.flatten()[total.abs().argmax()])
    for kind, effects in (("total", total), ("direct", -found.direct_heads[..., token].nan_to_num())):
        assert numbers(tab.locator(f".heads .{kind} .scale")) == near(-effects.abs().max(), effects.abs().max())
        highest = tab.locator(f".heads .{kind} .cell").nth(effects.T.argmax().item())
        assert is_orange(highest.evaluate("(cell) => cell.style.background"))


def check_the_rest(tab, found, token):
    press(tab.locator(".heads .direct .cell").nth(1))
    assert tab.inner_text(".heads .readout") == "Layer 1 has no heads."
    press(tab.locator(".stretch").first)
    tab.keyboard.press("ArrowRight")
    assert numbers(tab.locator(".words .readout")) == near(found.stretches[1].effects[token])
    press(tab.locator(".layers .total .cell").nth(2 * LAYERS + 7))
    expected = near(found.layers[1, 0, 7, token], -found.direct_layers[0, 7, token])
    assert numbers(tab.locator(".layers .readout")) == expected
    assert numbers(tab.locator(".layers .total .scale"))[1] < 10  # layer 0's MLP does not set it
    tab.locator(".lens .map").press("ArrowLeft")
    assert f"layer 28 it has {found.lens[28, token].exp():.1%}" in tab.inner_text(".lens .readout")


def test_without_scripts_and_styles_the_maps_are_a_picture(found):
    words = [text.replace("it", "\x1b<&") for text in found.prompt]  # which XML cannot hold as they are
    html = replace(found, prompt=words)._repr_html_()
    stripped = re.sub(r'<(script|style)>.*?</\1>| (data-\w+|style|class)="[^"]*"', "", html, flags=re.DOTALL)
    picture = ElementTree.fromstring(b64decode(re.search(r'src="data:image/svg\+xml;base64,([^"]+)"', stripped)[1]))
    total, direct = ([cell.get("fill") for cell in cells] for cells in picture.findall("{*}g")[:2])
    for fills, effects in ((total, found.heads), (direct, -found.direct_heads)):
        flat = effects[..., found.token].T.flatten()
        assert [fill == "none" for fill in fills] == flat.isnan().tolist()
        assert all(is_orange(fills[at]) == (flat[at] > 0) for at in np.flatnonzero(flat.abs().numpy() > 2))
    layer, head = divmod(found.heads[..., found.token].nan_to_num().abs().argmax().item(), HEADS)
    listed = re.search(rf"<td>{layer}\.{head}</td><td>(.*?)</td>", stripped)[1]
    assert [float(listed)] == near(found.heads[layer, head, found.token])


def test_the_figure_draws_any_tokens_effects(found):
    figure = explanation_figure(found, token=1, width="5.5in")
    words, attention, *_, total, direct = figure.data
    np.testing.assert_array_equal(total.z, found.heads[..., 1].T)
    np.testing.assert_array_equal(direct.z, -found.direct_heads[..., 1].T)
    np.testing.assert_array_equal(attention.y, found.layers[1, 0, :, 1])
    assert max(map(abs, words.x)) == max(abs(stretch.effects[1].item()) for stretch in found.stretches)
    assert figure.layout.width == 5.5 * 96 and (found.layers[:, 1, 0] == 50).all()
    for token in (len(found.tokens), "Ada"):
        with pytest.raises(MechuqError, match="a place among"):
            explanation_figure(found, token)


@needs_browser
def test_the_figure_can_be_read_at_any_size(found):
    styles = [{}, {"width": "3.25in"}, {"width": "5.5in", "height": "4in", "title": "", "font_size": 9}]
    assert not faults({str(style): explanation_figure(found, **style) for style in styles})
