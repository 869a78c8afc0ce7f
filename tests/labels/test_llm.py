import pytest

from mechuq.labels.llm import read_verdict


@pytest.mark.parametrize(
    ("verdict", "replies"),
    [
        (True, ["correct", "**Correct.**", "Yes", "Yes, it matches.", '{"verdict": "correct"}', "Correct: it is Lima"]),
        (True, ["<think>Incorrect? No.</think>\n\nCorrect", "It names Lima, not Quito.\nSo the response is correct."]),
        (False, ["incorrect", "Not correct.", "The answer is not correct", "No.", '{"correct": false}', "Correct: no"]),
        (False, ["The correct answer is Lima.\nVerdict: INCORRECT", "Is it correct? No.", "Wrong, because it is 3."]),
        (None, ["", " \n", "Correct?", "The correct answer is Lima.", "<think>Correct, I guess", "No idea", "Lima"]),
        (None, ["Partially correct", "Correct or incorrect", "Yes, it is incorrect.", "Correct. Wait. Incorrect."]),
        (None, ["Correct, if Lima counts.", "I cannot tell if it is correct.", "Not entirely correct", "Correct, no."]),
        (None, ["The reference answer is correct."]),
        (None, ["Right, let me check the reference.", "Right. The reference says Lima, while this says Quito."]),
    ],
)
def test_a_reply_is_read_as_a_reader_would(verdict, replies):
    assert {reply: read_verdict(reply) for reply in replies} == dict.fromkeys(replies, verdict)


def test_a_reply_that_is_cut_off_counts_only_if_it_opens_with_its_verdict():
    assert read_verdict("Correct. It names the", is_cut_off=True)
    assert read_verdict("Let me see. The response is correct", is_cut_off=True) is None
