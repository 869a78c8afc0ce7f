"""`check`'s page and the shaded tokens, in a browser."""

from mechuq.drawing.pages import coloured_answer, marked_answers, write_page
from tests.browser import at_both_widths, is_on_screen, needs_browser, press, scrolls_sideways

UUID = "0b9c1f52-7f5e-4c53-9d0e-5a1b2c3d4e5f"
LONG_QUESTION = "Please tell me " + "a great deal " * 40 + "about <b>the end</b>."
SAID, KNOWN = "The shop number {:02} sells bread. ", "Shop {:02} is a bakery. "


def record(question, count):
    def place(text, number):
        return {"start": number * len(text.format(0)), "end": (number + 1) * len(text.format(0)) - 1}

    sentences = [place(SAID, at) | {"risk": at / 100, "evidence": place(KNOWN, at)} for at in range(count)]
    answer = "".join(map(SAID.format, range(count)))
    return {"id": UUID, "question": question, "answer": answer, "risk": 0.5, "sentences": sentences, "spans": []}


@needs_browser
def test_checked_answers_and_shaded_tokens_can_be_read_by_touch_and_by_key(tmp_path):
    records = [record("What does the shop sell?", 90), record(LONG_QUESTION, 1)]
    view = marked_answers(records, 2 * ["".join(map(KNOWN.format, range(90)))], notes=["a/long/path" * 20])
    view += coloured_answer(["<i>", "x" * 200], [0.25, 1.5], "Entropy")
    write_page(path := tmp_path / "page.html", "Checked", view)
    with at_both_widths(path) as tabs:
        for tab in tabs:
            assert not scrolls_sideways(tab)
            assert tab.locator(".question").first.bounding_box()["height"] < 50  # beside a UUID
            note, sentences = tab.locator(".chosen").first, tab.locator(".sentence")
            press(sentences.nth(2))
            assert "0.02" in note.inner_text() and KNOWN.format(2).strip() in note.inner_text() and is_on_screen(note)

            sentences.nth(5).press("Space")
            assert KNOWN.format(5).strip() in note.inner_text() and tab.evaluate("scrollY") == 0
            sentences.nth(70).evaluate("(sentence) => sentence.scrollIntoView(false)")  # where the note lies
            sentences.nth(70).press("Enter")
            chosen = sentences.nth(70).bounding_box()
            assert is_on_screen(note) and chosen["y"] + chosen["height"] <= note.bounding_box()["y"]

            assert LONG_QUESTION not in tab.inner_text("body")
            press(tab.locator(".question summary"))
            assert LONG_QUESTION in tab.inner_text("body")

            tab.get_by_text("Values").press("Enter")
            assert tab.locator("details td").all_inner_texts() == ["<i>", "0.250", "x" * 200, "1.500"]
            assert not scrolls_sideways(tab)
