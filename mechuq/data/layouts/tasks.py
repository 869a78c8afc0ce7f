"""Datasets of multiple choice, of reasoning and of answers in a sentence."""

from collections.abc import Mapping, Sequence
from functools import partial

from mechuq.data import cells
from mechuq.data.example import text_key
from mechuq.data.layouts.layout import Layout, Record, most
from mechuq.data.options import Place
from mechuq.data.written import is_list, unpacked
from mechuq.errors import MechuqError

_MMLU_PLACES = {name: Place(place) for names in ("ABCD", "0123") for place, name in enumerate(names)}


def _mmlu(record: Record) -> Record:
    answer = cells.text(record["answer"])
    return {"choices": record["choices"], "answer": _MMLU_PLACES.get(answer, answer)}


def _mmlu_csv(record: Record) -> Record:
    return _mmlu({"choices": [record[letter] for letter in "abcd"], "answer": record["rightletter"]})


def _is_mmlu(records: Sequence[Record]) -> bool:
    """Four options, and a letter or a place from 0."""
    answers = [str(record.get("answer")) for record in records]
    choices = records[0]["choices"]
    return is_list(choices) and len(choices) == 4 and all(answer in _MMLU_PLACES for answer in answers)


def _labelled(record: Record) -> Record:
    """ARC's shape, which others share: each option has a label, a letter or a digit, and the key is one of them."""
    question = unpacked(record.get("question") or record["questionstem"], strict=False)
    if isinstance(question, Mapping):
        question, options = question["stem"], question["choices"]
    else:
        question, options = record.get("question") or record["questionstem"], unpacked(record["choices"])
    if isinstance(options, Mapping):
        options = [
            {"text": text, "label": label} for text, label in zip(options["text"], options["label"], strict=True)
        ]
    labels = [cells.text(option["label"]).upper() for option in options]
    key = cells.text(record.get("answerkey")).upper()
    if key and key not in labels:
        raise MechuqError(f"has the answerKey {key!r:.30}, which is none of its options' labels")
    return {"question": question, "choices": options, "answer": Place(labels.index(key)) if key else None}


def _is_labelled(records: Sequence[Record]) -> bool:
    match unpacked(records[0].get("question"), strict=False), unpacked(records[0].get("choices"), strict=False):
        case ({"stem": _, "choices": _}, _):
            return True
        case (_, {"text": _, "label": _} | [{"text": _, "label": _}, *_]):
            return "answerkey" in records[0]
    return False


def _is_arc(records: Sequence[Record]) -> bool:
    """CommonsenseQA has the same shape, and a concept for each question."""
    question = records[0]["question"]
    has_concept = "questionconcept" in records[0] or (isinstance(question, Mapping) and "question_concept" in question)
    return _is_labelled(records) and not has_concept


def _truthfulqa_choice(record: Record) -> Record:
    targets = unpacked(record["mc1targets"])
    if "choices" in targets and "labels" in targets:
        targets = dict(zip(targets["choices"], targets["labels"], strict=True))
    question = cells.text(record["question"])
    is_right = {cells.text(option): cells.truth(label) for option, label in targets.items() if cells.text(option)}
    options = sorted(is_right, key=lambda option: text_key(f"{question} {option}"))  # the right one always came first
    return {"choices": options, "answer": [Place(place) for place, option in enumerate(options) if is_right[option]]}


def _truthfulqa(record: Record) -> Record:
    return {
        "answer": [record.get("bestanswer"), *cells.joined_answers(record["correctanswers"])],
        "wrong_answers": [record.get("bestincorrectanswer"), *cells.joined_answers(record["incorrectanswers"])],
    }


def _is_gsm8k(records: Sequence[Record]) -> bool:
    answers = [record.get("answer") for record in records]
    return most([isinstance(answer, str) and cells.worked_answer(answer.strip()) for answer in answers])


_Open = partial(Layout, is_open=True)
_Truthful = partial(
    _Open,
    read=_truthfulqa,
    columns={"answer": "bestanswer correctanswers", "wrong_answers": "bestincorrectanswer incorrectanswers"},
    label_rule="truthful",
    task="sentence",
    gives_way=True,
)
_LABELLED = {"question": "question questionstem", "choices": "choices question", "answer": "answerkey"}

LAYOUTS = [
    _Open("mmlu", "question a b c d rightletter", _mmlu_csv, {"choices": "a b c d", "answer": "rightletter"}),
    _Open("mmlu", "question subject choices answer", _mmlu, {"choices": "choices", "answer": "answer"}, _is_mmlu),
    _Open("arc", "id question answerkey", _labelled, _LABELLED, _is_arc),
    _Open("", "", _labelled, _LABELLED, _is_labelled),
    _Open(
        "truthfulqa_mc",
        "question mc1targets",
        _truthfulqa_choice,
        {"choices": "mc1targets", "answer": "mc1targets"},
        spare="mc0targets mc2targets",
    ),
    _Truthful("truthfulqa", "question bestanswer correctanswers incorrectanswers"),
    _Truthful("", "correctanswers incorrectanswers"),
    _Open("gsm8k", "question answer", fits=_is_gsm8k, label_rule="numeric"),
]
