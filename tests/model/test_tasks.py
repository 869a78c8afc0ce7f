from dataclasses import replace

import pytest

from mechuq import Decoding, Example, MechuqError, PromptStyle
from mechuq.model.decoding import Draft
from mechuq.model.prompts import Prompter
from mechuq.model.tasks import decoding_for, shots_for
from tests.model import formats

CHOICE = Example("c", "Sky?", references=["blue"], task="choice", choices=["red {0}", "blue"])
SUM = Example("r", "Two and two?", references=["4"], task="reasoning", solution="Add them.\n2 + 2 = 4")
SHORT = Example("s", "Sky?", "It is blue.", ["blue"])


@pytest.mark.parametrize(
    ("example", "instruction", "query", "answer"),
    [
        (
            SHORT,
            "Answer each question from its context. Give only the answer, in as few words as you can.",
            "Context: It is blue.\nQuestion: Sky?\nAnswer:",
            "blue",
        ),
        (
            CHOICE,
            "Answer each question. Give only the letter of the right option.",
            "Question: Sky?\nA. red {0}\nB. blue\nAnswer:",
            "B",
        ),
        (
            SUM,
            'Answer each question. Reason step by step, and end with "The answer is" and the answer.',
            "Question: Two and two?\nAnswer:",
            "Add them.\n2 + 2 = 4\nThe answer is 4.",
        ),
    ],
)
def test_each_task_has_its_prompt(example, instruction, query, answer):
    text = formats.byte_level(None)
    prompt = Prompter(text, shots=[example]).prompt(example)
    assert text.decode(prompt.ids.tolist()) == f"{instruction}\n\n{query} {answer}\n\n{query}"


@pytest.mark.parametrize("query", [None, "Q:\n{question}\nSay:"])
@pytest.mark.parametrize("task", ["choice", "short"])
def test_options_are_part_of_the_question_in_any_query(query, task):
    text = formats.byte_level()
    prompt = Prompter(text, PromptStyle(query=query)).prompt(replace(CHOICE, task=task))
    assert text.decode(prompt.ids[prompt.mask("question")].tolist()).strip() == "Sky?\nA. red {0}\nB. blue"


def test_a_shot_whose_reference_is_no_option_is_refused():
    with pytest.raises(MechuqError, match="none of its options"):
        Prompter(formats.byte_level(), shots=[replace(CHOICE, references=["green"])]).prompt(CHOICE)


def test_the_longest_task_sets_the_decoding_and_the_query_its_stop():
    assert decoding_for([SHORT]) == Decoding()
    assert decoding_for([CHOICE, SUM]) == Decoding(320, multiline=True, stop_at="\nQuestion:")
    assert decoding_for([SUM], "Problem: {question}\nSolution:").stop_at == "\nProblem:"


@pytest.mark.parametrize(
    ("change", "shots"), [({}, 3), ({"solution": None}, 0), ({"templated": True}, 0), ({"response": "4"}, 0)]
)
def test_shots_are_taken_only_where_they_help(change, shots):
    assert shots_for([replace(SUM, group=str(index), **change) for index in range(5)]) == shots


@pytest.mark.parametrize(
    ("pieces", "decoding", "judged", "scored"),
    [
        (["\n", "Lima", "\n", "more"], Decoding(), "Lima", "\nLima"),
        ([" ", "\n\n", "Lima", ".\n", "more"], Decoding(), "Lima.", " \n\nLima.\n"),
        (["\nLima", " too", " \n", "more"], Decoding(), "Lima too", "\nLima too"),
        (["\nLima\n", "more"], Decoding(), "Lima", "\nLima\n"),
        (["\n", "\n", "<|end|>"], Decoding(), "", ""),
        (["a", "\n", "4", "\n\n", "Quest", "ion", ":", "more"], decoding_for([SUM]), "a\n4", "a\n4"),
        (["4", ".\n", "Quest", "ion", ":", "more"], decoding_for([SUM]), "4.", "4.\n"),
        (["4", ".\nQuest", "ion", ":", "more"], decoding_for([SUM]), "4.", "4.\nQuest"),
        (["\n", "Question:", "more"], decoding_for([SUM]), "", ""),
        (["\nQ:", "</t>", "4", "\nQ:", "more"], Decoding(9, True, "</t>", "\nQ:"), "4", "\nQ:</t>4"),
    ],
)
def test_where_an_answer_begins_and_ends(pieces, decoding, judged, scored):
    text = formats.byte_level()
    text.tokenizer.add_tokens([piece for piece in pieces if len(text.tokenizer.encode(piece)) > 1])
    draft = Draft(text, frozenset([1]), decoding)
    for piece in pieces:
        if not draft.ended:
            [token] = text.tokenizer.encode(piece)
            draft.add(token, 0.0)
    answer = draft.answer()
    assert (answer.text, text.decode(answer.ids.tolist()), answer.truncated) == (judged, scored, False)
    assert len(draft.log_probs) == len(pieces) - (pieces[-1] == "more")
