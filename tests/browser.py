import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
needs_browser = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")
PHONE, WINDOW, HEIGHT = 420, 900, 700


@contextmanager
def at_both_widths(path):
    """The page, offline, on a phone with a touch screen and in a narrow window. A script's error fails the test."""
    with sync_playwright() as playwright:
        browser, errors, tabs = playwright.chromium.launch(executable_path=CHROMIUM), [], []
        for width in (PHONE, WINDOW):
            tab = browser.new_page(offline=True, viewport={"width": width, "height": HEIGHT}, has_touch=width == PHONE)
            tab.set_default_timeout(180_000)  # for a busy machine
            tab.on("pageerror", lambda error: errors.append(error))
            tab.goto(path.as_uri())
            tabs.append(tab)
        yield tabs
    assert not errors


def is_phone(tab):
    return tab.viewport_size["width"] == PHONE


def press(element):
    """With a finger on the phone, and otherwise with the mouse."""
    element.tap() if is_phone(element.page) else element.click()


def scrolls_sideways(tab):
    return tab.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")


def is_on_screen(element):
    box = element.bounding_box()
    is_across = 0 <= box["x"] <= element.page.viewport_size["width"] - box["width"]
    return is_across and -1 <= box["y"] <= HEIGHT - box["height"] + 1
