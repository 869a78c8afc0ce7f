"""Which of a table's columns plays which part."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from mechuq.errors import MechuqError, require_choice

USUAL_NAMES = {
    "question": ["questions", "query", "prompt", "input", "user_input"],
    "answer": [
        "answers",
        "reference",
        "references",
        "reference_answer",
        "gold",
        "gold_answer",
        "gold_answers",
        "golden_answers",
        "ground_truth",
        "target",
        "expected_answer",
        "correct_answer",
        "right_answer",
    ],
    "context": ["contexts", "passage", "paragraph", "knowledge"],
    "response": ["responses", "prediction", "completion", "generation", "model_answer", "model_response"],
    "messages": ["chat", "conversation"],
    "correct": ["is_correct"],
    "answerable": ["is_answerable"],
    "id": ["qid", "question_id", "example_id"],
    "group": ["group_id"],
    "choices": ["options"],
    "tools": [],
    "samples": [],
    "templated": [],
    "spans": ["unsupported_spans", "hallucinated_spans", "hallucination_spans", "error_spans"],
    "writer": [],
}
# Taken, the first that is there, only where no column has a usual name.
RARER_NAMES = {
    "question": ["question_stem", "problem"],
    "answer": ["correct_answers", "ground_truths", "reference_answers", "best_answer", "ideal", "answer_key"],
    "context": ["retrieved_contexts", "retrieved_context", "retrieved_passages", "passages"],
    "response": ["generated_text", "generated_answer"],
    "messages": ["conversations"],
    "choices": ["answer_choices", "answer_options"],
    "tools": ["functions"],
    "samples": ["sampled_responses", "sampled_answers"],
}


@lru_cache(maxsize=1024)
def folded(name: object) -> str:
    """A column's name without case, spaces or punctuation, so that `QuestionId` is `question_id`."""
    start = str(name)[:10_000]  # any cell may be tried as a name, and one of megabytes would take a gigabyte
    return re.sub(r"[\W_]", "", start.casefold())


ROLES = {folded(name): role for role, names in USUAL_NAMES.items() for name in [role, *names]}
KNOWN = {folded(name): role for role, names in RARER_NAMES.items() for name in names} | ROLES


def role_of(name: str) -> str:
    """The part that the columns option means by a name, such as "answer" by "references"."""
    role = ROLES.get(folded(name), name)
    require_choice("kind of column", role, USUAL_NAMES)
    return role


def spellings_of(found: Iterable[str], names: Iterable[str]) -> list[str]:
    """The columns called by the first of the names that the table has."""
    matches = ([column for column in found if _same(column, name)] for name in names)
    return next(filter(None, matches), [])


def assign_roles(found: Collection[str], named: Mapping[str, str], roles: Iterable[str]) -> dict[str, list[str]]:
    """For each role that the table fills, its column: the one `named` for it, or else the one with a usual name.

    A column comes as a list of its spellings, since JSON records need not agree on letter case.
    """
    chosen = {}
    for role, name in named.items():
        chosen[role] = [name] if name in found else spellings_of(found, [name])
        if not chosen[role]:
            raise MechuqError(f"There is no column {name!r}: {listing(found)}.")
    free = [column for column in found if not any(column in spellings for spellings in chosen.values())]
    for role in roles:
        candidates = [column for column in free if ROLES.get(folded(column)) == role]
        candidates = candidates or spellings_of(free, RARER_NAMES.get(role, []))
        if candidates and role not in chosen:
            if not all(_same(column, candidates[0]) for column in candidates):
                raise MechuqError(
                    f"The {role} could be in {' or '.join(map(repr, candidates))}, "
                    f"so name one with the columns option: {listing(found)}."
                )
            chosen[role] = candidates
    return chosen


def refuse_repeats(names: Iterable[object]) -> None:
    """Refuse a header that has a name twice, which would hide one of the two columns."""
    found = [str(name) for name in names if str(name)]
    for name, count in Counter(found).items():
        if count > 1:
            raise MechuqError(f"Two columns are called {name!r}, so rename one: {listing(found)}.")


def listing(found: Iterable[str]) -> str:
    """The end of a message about columns."""
    return "the columns found are " + ", ".join(repr(str(column)[:60]) for column in list(found)[:40])


def _same(column: str, name: str) -> bool:
    return folded(column) == folded(name)
