"""Label rules: a comparison, a threshold, and the best of the references."""

import math
from collections.abc import Callable, Iterable, Sequence

from mechuq.errors import MechuqError, require_choice
from mechuq.labels.bertscore import BERTSCORE_MODEL, bertscore
from mechuq.labels.cross_encoder import NLI_MODEL, CrossEncoder
from mechuq.labels.lexical import exact_match, f1, numeric, rouge_l

LEXICAL: dict[str, Callable[[str, str], float]] = {
    "rouge_l": rouge_l,
    "exact_match": exact_match,
    "f1": f1,
    "numeric": numeric,
}
RULES = [*LEXICAL, "bertscore", "nli"]
YES_OR_NO = ["exact_match", "numeric"]
DEFAULT_THRESHOLDS = {"rouge_l": 0.5, "f1": 0.5, "bertscore": 0.95}
ROUNDING = 1e-9  # short answers often score the threshold exactly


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
) -> list[bool | None]:
    """Whether each answer is right by its best reference, or None where it has no reference.

    An empty answer is always wrong, and one that repeats a reference letter for letter is always right.

    Args:
        rule: rouge_l, exact_match, f1, numeric, bertscore or nli, with an optional threshold: "rouge_l:0.3".
        answers: The answers to judge.
        references: For each answer, the right ones.
        questions: For each answer, its question, which nli puts before both texts.
        model: The helper model of bertscore or nli.
    """
    name, threshold = _parse(rule)
    if not len(answers) == len(references) == len(questions):
        raise MechuqError(
            f"There are {len(answers)} answers, {len(references)} lists of references and {len(questions)} questions, "
            "but the numbers must be equal."
        )
    if any(isinstance(accepted, str) for accepted in references):
        raise MechuqError("Each answer's references must be a list of texts, not one text.")

    labels: list[bool | None] = []
    undecided = []
    for index, (answer, accepted) in enumerate(zip(answers, references, strict=True)):
        answer, accepted = answer.strip(), [text.strip() for text in accepted if text.strip()]
        labels.append(answer in accepted if accepted else None)
        if answer and not labels[index]:
            lead = f"{questions[index]} " if name == "nli" else ""
            undecided += [(index, (lead + answer, lead + reference)) for reference in accepted]

    if undecided:
        scores = _scores(name, threshold, [pair for _, pair in undecided], model)
        for (index, _), score in zip(undecided, scores, strict=True):
            if score >= (threshold or 1) - ROUNDING:
                labels[index] = True
    return labels


def _scores(name: str, threshold: float | None, pairs: list[tuple[str, str]], model: str | None) -> Iterable[float]:
    if name in LEXICAL:
        return [LEXICAL[name](*pair) for pair in pairs]
    if name == "bertscore":
        return bertscore(pairs, model)
    nli = CrossEncoder(model or NLI_MODEL)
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
