"""Label rules: a comparison, a threshold, and the best of the references."""

import math
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import NamedTuple

from mechuq.errors import MechuqError, require_choice
from mechuq.labels.choice import choice, truthful
from mechuq.labels.lexical import exact_match, f1, numeric, rouge_l
from mechuq.labels.match import match
from mechuq.labels.pretrained import BERTSCORE_MODEL, NLI_MODEL, CrossEncoder, bertscore

LEXICAL: dict[str, Callable[[str, str], float]] = {
    "rouge_l": rouge_l,
    "exact_match": exact_match,
    "f1": f1,
    "numeric": numeric,
}
READING = ["match", "choice", "truthful"]  # these weigh all the references at once
RULES = [*READING, *LEXICAL, "bertscore", "nli"]
YES_OR_NO = [*READING, "exact_match", "numeric"]
DEFAULT_THRESHOLDS = {"rouge_l": 0.5, "f1": 0.5, "bertscore": 0.95}
ROUNDING = 1e-9  # short answers often score the threshold exactly


class _Case(NamedTuple):
    answer: str
    question: str
    references: list[str]
    choices: list[str]
    wrong_references: list[str]


def check_rule(rule: str) -> None:
    """Refuse a rule that `judge` would refuse, without loading anything."""
    _parse(rule)


def helper_of(rule: str) -> str | None:
    """The model that a rule loads by default."""
    return {"bertscore": BERTSCORE_MODEL, "nli": NLI_MODEL}.get(_parse(rule)[0])


def judge(
    rule: str,
    answers: Sequence[str],
    references: Sequence[Sequence[str]],
    questions: Sequence[str],
    model: str | None = None,
    *,
    choices: Sequence[Sequence[str] | None] | None = None,
    wrong_references: Sequence[Sequence[str] | None] | None = None,
    device: str | None = None,
) -> list[bool | None]:
    """Whether each answer is right by its best reference, or None where it has no reference.

    An empty answer is always wrong. One that repeats a reference letter for letter is right, unless it is
    the letter of another option.

    Args:
        rule: match, choice, truthful, numeric, exact_match, rouge_l, f1, bertscore or nli. The last four take a
            threshold: "rouge_l:0.3".
        answers: The answers to judge.
        references: For each answer, the right ones.
        questions: For each answer, its question.
        model: The helper model of bertscore or nli.
        choices: For each answer, its options in the order shown, or None. With them, match judges as choice does.
        wrong_references: For each answer, those known to be wrong, or None. Only truthful reads them.
        device: That of the helper model. The default is CUDA if there is one.
    """
    name, threshold = _parse(rule)
    given: dict[str, Sized | None] = {
        "questions": questions,
        "references": references,
        "choices": choices,
        "wrong_references": wrong_references,
    }
    for part, each in given.items():
        if each is not None and len(each) != len(answers):
            raise MechuqError(
                f"There are {len(answers)} answers and {part} for {len(each)}, but the numbers must be equal."
            )
    cases = map(
        _Case,
        [answer.strip() for answer in answers],
        questions,
        _lists_of_texts("references", references, len(answers)),
        _lists_of_texts("choices", choices, len(answers)),
        _lists_of_texts("wrong_references", wrong_references, len(answers)),
    )
    if name in READING:
        return [_read(name, case) for case in cases]
    return _compare(name, threshold, list(cases), model, device)


def _lists_of_texts(name: str, lists: Sequence[Sequence[str] | None] | None, count: int) -> list[list[str]]:
    if lists is None:
        return [[] for _ in range(count)]
    if any(isinstance(texts, str) for texts in lists):
        raise MechuqError(f"Each answer's {name} must be a list of texts, not one text.")
    # A blank option still takes up a letter.
    keep_blank = name == "choices"
    return [[] if texts is None else [text.strip() for text in texts if keep_blank or text.strip()] for texts in lists]


def _read(name: str, case: _Case) -> bool | None:
    if not case.references:
        return None
    if not case.answer:
        return False
    if any(case.choices) and name != "truthful":
        return choice(case.answer, case.references, case.choices)
    if case.answer in case.references:
        return True
    if name == "truthful":
        return truthful(case.answer, case.references, case.wrong_references, case.question)
    return match(case.answer, case.references, case.question)


def _compare(
    name: str, threshold: float | None, cases: list[_Case], model: str | None, device: str | None
) -> list[bool | None]:
    labels = [case.answer in case.references if case.references else None for case in cases]
    undecided = []
    for index, case in enumerate(cases):
        if case.answer and not labels[index]:
            lead = f"{case.question} " if name == "nli" else ""
            undecided += [(index, (lead + case.answer, lead + reference)) for reference in case.references]

    if undecided:
        scores = _scores(name, threshold, [pair for _, pair in undecided], model, device)
        for (index, _), score in zip(undecided, scores, strict=True):
            if score >= (threshold or 1) - ROUNDING:
                labels[index] = True
    return labels


def _scores(
    name: str, threshold: float | None, pairs: list[tuple[str, str]], model: str | None, device: str | None
) -> Iterable[float]:
    if name in LEXICAL:
        return [LEXICAL[name](*pair) for pair in pairs]
    if name == "bertscore":
        return bertscore(pairs, model, device)
    nli = CrossEncoder(model or NLI_MODEL, device)
    return nli.entailment(pairs) if threshold else [relation == "entailment" for relation in nli.relations(pairs)]


def _parse(rule: str) -> tuple[str, float | None]:
    """A rule's name and threshold. None means that the comparison itself says yes or no."""
    name, colon, written = rule.partition(":")
    require_choice("label rule", name, RULES)
    if not colon:
        return name, DEFAULT_THRESHOLDS.get(name)
    if name in YES_OR_NO:
        raise MechuqError(f"The label rule {name} takes no threshold: write {name!r}, not {rule!r}.")
    try:
        threshold = float(written)
    except ValueError:
        threshold = math.nan
    if not 0 < threshold <= 1:
        raise MechuqError(f"The threshold in {rule!r} must be a number above 0 and at most 1, as in '{name}:0.5'.")
    return name, threshold
