import shutil

import pytest

from mechuq.cli.demo import PARTS, demo
from tests.browser import at_both_widths, is_on_screen, needs_browser, press, scrolls_sideways
from tests.standins import quick_statistics


@needs_browser
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_page_has_every_part_and_fits_both_widths(folder_of, tmp_path, monkeypatch):
    quick_statistics(monkeypatch)
    folder = shutil.copytree(folder_of("llama"), tmp_path / "R&amp;D")
    with at_both_widths(demo(tmp_path, str(folder), 3)) as tabs:
        for tab in tabs:
            tab.wait_for_function("[...document.querySelectorAll('.plot')].every(one => one.querySelector('svg'))")
            assert tab.locator("h2").evaluate_all("(parts) => parts.map((part) => part.id)") == [*PARTS]
            assert tab.locator(".plot").count() >= 5 and tab.locator(".heads .cell").count()
            text = tab.inner_text("body")
            assert tab.locator(".risk").count() == 2 and "answered 3 questions" in text and "R&amp;D" in text
            assert not scrolls_sideways(tab)
            assert tab.locator(".plot").evaluate_all(
                "(all) => all.every((one) => one.scrollWidth <= one.clientWidth + 1)"
            )
            press(tab.locator("nav a").last)
            assert is_on_screen(tab.locator("#check"))
    assert (tmp_path / "report/index.html").is_file()
