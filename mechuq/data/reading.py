"""`read_examples`: from a source to checked examples."""

import ast
import csv
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mechuq.data.example import Example, text_key


def read_examples(source: Any, **options: Any) -> list[Example]:
    path = Path(source)
    if path.suffix == ".tsv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [_identified(_dpr(*row)) for row in csv.reader(file, delimiter="\t")]
    articles = json.loads(path.read_text(encoding="utf-8-sig"))["data"]
    return [
        Example(
            qa["id"],
            qa["question"].strip(),
            paragraph["context"].strip(),
            _texts(answer["text"] for answer in qa["answers"]),
            answerable=bool(qa["answers"]),
            dataset="squad2" if "is_impossible" in qa else "squad",
        )
        for article in articles
        for paragraph in article["paragraphs"]
        for qa in paragraph["qas"]
    ]


def _texts(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, values))))


def _identified(example: Example) -> Example:
    content = [example.question, example.context, sorted(example.references), example.response, example.messages]
    return replace(example, id=text_key(json.dumps([*content, example.correct, example.group])))


def _dpr(question: str, aliases: str) -> Example:
    references = _plainest_first(_texts(map(_unquoted, ast.literal_eval(aliases))))
    return Example("", _unquoted(question).strip(), references=references, dataset="triviaqa")


def _unquoted(text: str) -> str:
    """Undo the second layer of CSV quoting that some of TriviaQA's texts carry."""
    return text[1:-1].replace('""', '"') if '""' in text and text[0] == text[-1] == '"' else text


def _plainest_first(aliases: list[str]) -> list[str]:
    """Move to the front the plainly spelt alias that most others contain: "Utah", of "Utah (State)" and "US-UT"."""
    words = {alias: " {} ".format(" ".join(re.findall(r"\w+", alias.lower()))) for alias in aliases}

    def merit(alias: str) -> tuple[bool, int, bool, int]:
        plain = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 .'&-]*", alias) is not None
        well_cased = not (alias.isupper() or alias.islower())
        return plain, sum(words[alias] in other for other in words.values()), well_cased, -len(alias)

    return _texts([max(aliases, key=merit, default=""), *aliases])
