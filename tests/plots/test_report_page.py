"""The report's page, as it is used on a phone and in a narrow window."""

import shutil
from urllib.parse import unquote

import pandas as pd

import mechuq
from tests.browser import at_both_widths, is_on_screen, is_phone, needs_browser, press, scrolls_sideways
from tests.synthetic import make_run

UUID = "0b9c1f52-7f5e-4c53-9d0e-5a1b2c3d4e5f"


@needs_browser
def test_the_page_at_both_widths(tmp_path):
    run = make_run(tmp_path / "run", ["perplexity", "length"], 60)
    rows = list(run.folder.answers().values())
    rows[7]["question"] = f"What is the capital of Rússia? {UUID * 3}"
    shutil.rmtree(run.path / "answers")
    run.folder.add_answers(rows)
    run = mechuq.open_run(run.path)
    page = mechuq.write_report(run, tmp_path / "report", [])
    table = mechuq.evaluation.example_table(run)
    with at_both_widths(page) as tabs:
        for tab in tabs:
            tab.wait_for_function("[...document.querySelectorAll('.plot')].every(one => one.querySelector('.trace'))")
            assert not scrolls_sideways(tab)
            check_the_links(tab, page.parent)
            check_a_figure(tab)
            check_the_search(tab)
            check_the_kinds(tab, table)
        check_going_back(tabs[0], table, page)
    drawn_from = pd.read_csv(page.parent / "figures/auroc.csv")
    assert set(drawn_from["method"]) == {"perplexity", "length"}


def column(tab, name):
    return tab.locator(f'td[data-name="{name}"]').all_text_contents()


def check_the_links(tab, folder):
    targets = tab.locator("a[href]").evaluate_all("(links) => links.map((link) => link.getAttribute('href'))")
    files = {unquote(target) for target in targets if not target.startswith("#")}
    assert files == {path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*.*")} - {"index.html"}
    assert all(tab.locator(target).count() == 1 for target in set(targets) if target.startswith("#"))
    press(tab.locator("nav").get_by_text("answers"))
    assert is_on_screen(tab.locator(".examples h3"))


def check_a_figure(tab):
    plot = tab.locator(".plot").first
    plot.scroll_into_view_if_needed()
    with tab.expect_download() as download:
        plot.locator(".modebar-btn").first.dispatch_event("click")
    assert download.value.suggested_filename == "auroc.svg"
    if is_phone(tab):
        plot.locator(".point").first.tap(force=True)
        plot.locator(".hovertext").first.wait_for(timeout=30_000)
        box, before = plot.locator(".nsewdrag").first.bounding_box(), tab.evaluate("scrollY")
        screen, x, y = tab.context.new_cdp_session(tab), box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for step, kind in enumerate(["touchStart", *4 * ["touchMove"]]):
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - 25 * step}]})
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert tab.evaluate("scrollY") > before


def check_the_search(tab):
    for words in ("capital russia", "Russia ", " RÚSSIA  what"):
        tab.fill("[name=words]", words)
        assert column(tab, "ID") == ["q7"]
    assert tab.locator('td[data-name="Question"]').bounding_box()["width"] > 150
    assert tab.locator(".examples .scroll").evaluate("(table) => table.scrollWidth <= table.clientWidth")
    press(tab.locator("[name=values]"))
    tokens = tab.locator("td span").evaluate_all("(spans) => spans.map((span) => Number(span.title).toFixed(2))")
    assert tokens and tab.locator("td sub").all_text_contents() == tokens
    tab.fill("[name=words]", "")


def check_the_kinds(tab, table):
    right, found = table["correct"].astype(bool), []
    tab.select_option("[name=kind]", "confident error")
    risks = {"Perplexity": table["risk_perplexity"], "Answer length": table["risk_length"]}
    for name, risk in (risks | {"1 − confidence": -table["confidence"]}).items():
        tab.select_option("[name=risk]", name)
        found.append(column(tab, "ID"))
        assert found[-1] == table["id"][~right & (risk <= risk[right].median())].tolist()[:25]
    assert found[0] != found[1] and found[2] == table["id"][table["kind"] == "confident error"].tolist()[:25]


def check_going_back(tab, table, page):
    tab.select_option("[name=kind]", "all")
    tab.select_option("[name=risk]", "Answer length")
    tab.get_by_role("button", name="Risk").press("Enter")
    press(tab.get_by_role("button", name="Next"))
    shown = column(tab, "ID"), column(tab, "Risk")
    (elsewhere := page.parents[1] / "elsewhere.html").write_text("Elsewhere")
    tab.goto(elsewhere.as_uri())
    tab.go_back()
    assert tab.input_value("[name=risk]") == "Answer length" and (column(tab, "ID"), column(tab, "Risk")) == shown
    expected = table.set_index("id")["risk_length"][shown[0]]
    assert (abs(expected - [*map(float, shown[1])]) < 0.006).all()
