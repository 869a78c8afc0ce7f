"""The time to evaluate every method and to use the report, on made-up results of SmolLM2-135M's shape."""

import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import typer
from playwright.sync_api import sync_playwright

import mechuq
from benchmarks.timing import hardware
from tests.browser import CHROMIUM
from tests.synthetic import PLAIN, TRAINED, make_run


@contextmanager
def timed(what):
    start = time.perf_counter()
    yield
    print(f"{what}: {time.perf_counter() - start:.2f} s", flush=True)


def use(page):
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True)
        with timed(f"Opening its page, of {page.stat().st_size / 1e6:.0f} MB"):
            tab.goto(page.as_uri())
        with timed("Sorting the examples"):
            tab.locator(".examples").get_by_role("button", name="risk").click()
        with timed("Searching them"):
            tab.locator(".examples input").fill("question 17")


def main(counts: list[int] = [10_000]):  # noqa: B006 (typer reads it)
    print(hardware())
    for count in counts:
        with TemporaryDirectory() as folder:
            run = make_run(Path(folder, "run"), [*PLAIN, *TRAINED], count, signal=1, layers=30, width=576)
            with timed(f"Evaluating {len(run.methods)} methods on {count} examples"):
                mechuq.evaluate(run)
            with timed("The rest of the report"):
                page = mechuq.write_report(run, Path(folder, "report"), formats=[])
            if CHROMIUM:
                use(page)


if __name__ == "__main__":
    typer.run(main)
