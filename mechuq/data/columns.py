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
}


@lru_cache(maxsize=1024)
def folded(name: object) -> str:
    """A column's name without case, spaces or punctuation, so that `QuestionId` is `question_id`."""
    return re.sub(r"[\W_]", "", str(name).casefold())


ROLES = {folded(name): role for role, names in USUAL_NAMES.items() for name in [role, *names]}


def assign_roles(found: Collection[str], named: Mapping[str, str], roles: Iterable[str]) -> dict[str, list[str]]:
    """For each role that the table fills, its column: the one `named` for it, or else the one with a usual name.

    A column comes as a list of its spellings, since JSON records need not agree on letter case.
    """
    chosen = {}
    for role, name in named.items():
        role = ROLES.get(folded(role), role)
        require_choice("kind of column", role, USUAL_NAMES)
        chosen[role] = [column for column in found if (column == name if name in found else _same(column, name))]
        if not chosen[role]:
            raise MechuqError(f"There is no column {name!r}: {listing(found)}.")
    taken = {column for spellings in chosen.values() for column in spellings}
    for role in roles:
        candidates = [column for column in found if ROLES.get(folded(column)) == role and column not in taken]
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
