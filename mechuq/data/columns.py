"""The names that columns go by, and finding a table's column for a role by its name."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from mechuq.errors import MechuqError, require_choice

Record = Mapping[str, Any]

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
    "system": ["system_prompt"],
}
# A column of these names may also hold the passages' ids, or their number.
DOCUMENT_NAMES = [
    "retrieval_context",
    "retrieved_documents",
    "retrieved_docs",
    "source_documents",
    "documents",
    "docs",
    "chunks",
]
# Taken, the first that is there, only where no column has a usual name.
RARER_NAMES = {
    "question": ["question_stem", "problem"],
    "answer": [
        "correct_answers",
        "ground_truths",
        "reference_answers",
        "best_answer",
        "ideal",
        "answer_key",
        "expected_output",
    ],
    "context": ["retrieved_contexts", "retrieved_context", "retrieved_passages", "passages", *DOCUMENT_NAMES],
    "response": ["generated_text", "generated_answer", "actual_output"],
    "messages": ["conversations"],
    "choices": ["answer_choices", "answer_options"],
    "tools": ["functions"],
    "samples": ["sampled_responses", "sampled_answers"],
}
# Only data that is to be checked must have a response and a source, so only there are these taken for them.
RESPONSE_NAMES = ["answer", "output", "modeloutput", "llmoutput", "reply", "summary", "generatedsummary"]
ANY_TEXT_NAMES = ["text", "content", "body"]
SOURCE_NAMES = ["source", "sources", "sourcetext", "document", "doc", "article", *ANY_TEXT_NAMES]


@lru_cache(maxsize=1024)
def folded(name: object) -> str:
    """A column's name without case, spaces or punctuation, so that `QuestionId` is `question_id`."""
    start = str(name)[:10_000]  # any cell may be tried as a name, and one of megabytes would take a gigabyte
    return re.sub(r"[\W_]", "", start.casefold())


ROLES = {folded(name): role for role, names in USUAL_NAMES.items() for name in [role, *names]}
KNOWN = {folded(name): role for role, names in RARER_NAMES.items() for name in names} | ROLES


def fold_keys(record: Record) -> Record:
    """The same record, spelt alike whether it came from the official file or from the hub."""
    return {folded(key): value for key, value in record.items()}


def role_of(name: str) -> str:
    """The part that the columns option means by a name, such as "answer" by "references"."""
    role = ROLES.get(folded(name), name)
    require_choice("kind of column", role, USUAL_NAMES)
    return role


def spellings_of(found: Iterable[str], names: Iterable[str]) -> list[str]:
    """The columns called by the first of the names that the table has."""
    matches = ([column for column in found if _same(column, name)] for name in names)
    return next(filter(None, matches), [])


def value_of(record: Record, spellings: Sequence[str]) -> Any:
    """A record's cell in a column, however it spells the name."""
    return next((record[column] for column in spellings if column in record), None)


def assign_roles(found: Collection[str], named: Mapping[str, str], roles: Iterable[str]) -> dict[str, list[str]]:
    """For each role that the table fills, its column: the one `named` for it, or else the one with a usual name.

    A column comes as a list of its spellings, since JSON records need not agree on letter case.
    """
    chosen = {role: [name] if name in found else spellings_of(found, [name]) for role, name in named.items()}
    free = [column for column in found if not any(column in spellings for spellings in chosen.values())]
    for role in roles:
        candidates = [column for column in free if ROLES.get(folded(column)) == role]
        candidates = candidates or spellings_of(free, RARER_NAMES.get(role, []))
        if candidates and role not in chosen:
            if not all(_same(column, candidates[0]) for column in candidates):
                raise ambiguous(role, candidates, found)
            chosen[role] = candidates
    return chosen


def no_column(fault: str, found: Iterable[str]) -> MechuqError:
    """The error for a table in which a role's column cannot be told."""
    return MechuqError(f"{fault}, so name one with the columns option: {listing(found)}.")


def ambiguous(role: str, candidates: Iterable[str], found: Iterable[str]) -> MechuqError:
    """The error for several columns that could play one role."""
    return no_column(f"The {role} could be in {' or '.join(map(repr, candidates))}", found)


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
