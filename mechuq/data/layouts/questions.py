"""Question-answering datasets, in their own files and on the hub."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence

from mechuq.data import cells
from mechuq.data.example import text_key
from mechuq.data.layouts.layout import Layout, Record, fold_keys
from mechuq.data.written import is_list


def squad_questions(article: Record) -> Iterator[Record]:
    """The questions of an article in SQuAD's files, each with its paragraph as on the hub."""
    for paragraph in article["paragraphs"]:
        for question in paragraph["qas"]:
            yield {"context": paragraph["context"], **question}


def _squad(record: Record) -> Record:
    references = [] if record.get("isimpossible") is True else cells.answers(record["answers"])
    return {**record, "answer": references, "answerable": bool(references)}


def _is_squad(records: Sequence[Record]) -> bool:
    """Answers with a place in the passage set SQuAD apart from a user's table of the same columns."""
    return any("answer_start" in str(record.get("answers")) for record in records)


def _is_squad2(records: Sequence[Record]) -> bool:
    return "isimpossible" in records[0] or (
        _is_squad(records) and not all(cells.answers(record["answers"]) for record in records if "answers" in record)
    )


def _halueval(record: Record) -> Record:
    return {"question": record["question"], "context": record["knowledge"], "answer": [record["rightanswer"]]}


def halueval_pair(record: Record) -> list[Record]:
    """The two written answers to a question, as columns to add to its row."""
    return [
        {"response": record["rightanswer"], "correct": True},
        {"response": record["hallucinatedanswer"], "correct": False},
    ]


def _triviaqa(record: Record) -> Record:
    answer = fold_keys(record.get("answer") or {})
    aliases = [answer.get("value"), *answer.get("aliases", [])]
    pages = record.get("entitypages")
    return {
        "id": record["questionid"],
        "question": record["question"],
        "group": text_key(record["question"]),
        "context": pages.get("wiki_context") if isinstance(pages, Mapping) else None,
        "answer": [alias for alias in aliases if alias != "<unk>"],  # the hub's test split hides its answers so
    }


def _triviaqa_dpr(record: Record) -> Record:
    aliases = cells.texts(map(_unquoted, ast.literal_eval(record["dpraliases"])))
    return {"question": _unquoted(record["question"]), "answer": [_plainest(aliases), *aliases]}


def _unquoted(text: str) -> str:
    """Undo the second layer of CSV quoting that some of TriviaQA's texts carry."""
    return text[1:-1].replace('""', '"') if '""' in text and text[0] == text[-1] == '"' else text


def _plainest(aliases: list[str]) -> str:
    """The plainly spelt alias that most others contain: "Utah", rather than "Utah (State)" or "US-UT"."""
    words = {alias: " {} ".format(" ".join(re.findall(r"\w+", alias.lower()))) for alias in aliases}

    def merit(alias: str) -> tuple[bool, int, bool, int]:
        plain = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 .'&-]*", alias) is not None
        well_cased = not (alias.isupper() or alias.islower())
        return plain, sum(words[alias] in other for other in words.values()), well_cased, -len(alias)

    return max(aliases, key=merit, default="")


def _hotpotqa(record: Record) -> Record:
    paragraphs = record.get("context", [])
    if isinstance(paragraphs, Mapping):
        paragraphs = zip(paragraphs["title"], paragraphs["sentences"], strict=True)
    context = [f"{title}: {''.join(sentences)}" for title, sentences in paragraphs]
    return {**record, "context": context, "group": text_key(record["question"])}


def _is_hotpotqa(records: Sequence[Record]) -> bool:
    match records[0]:
        case {"context": {"sentences": _} | [[str(), list()], *_]}:
            return True
        case {"context": _}:
            return False
    return all(record.get("type") in ("bridge", "comparison") for record in records)


def _is_nq_open(records: Sequence[Record]) -> bool:
    """Its columns are anyone's, but its questions are search queries: lower case, with no question mark."""
    if not all("answer" in record for record in records):
        return False
    questions = [str(record.get("question")) for record in records]
    queries = sum(question.islower() and not question.endswith("?") for question in questions)
    return len(records[0]) == 2 and is_list(records[0]["answer"]) and queries > 0.9 * len(records)


def _svamp(record: Record) -> Record:
    return {
        "id": record.get("id"),
        "question": f"{cells.text(record['body'])} {cells.text(record['question'])}",
        "answer": cells.text(record["answer"]).removesuffix(".0"),
    }


def _bioasq(record: Record) -> Record:
    exact = record.get("exactanswer") or []
    if record["type"] == "summary":
        answer = record.get("idealanswer")
    elif record["type"] == "list":  # every item is required, so together they are one reference
        answer = [", ".join(name for item in exact for name in cells.answers(item)[:1])]
    else:
        answer = exact
    return {
        "id": record["id"],
        "question": record["body"],
        "group": text_key(record["body"]),
        "context": [snippet["text"] for snippet in record.get("snippets") or []],
        "answer": answer,
    }


def _is_bioasq(records: Sequence[Record]) -> bool:
    return records[0]["type"] in ("yesno", "factoid", "list", "summary")


_SQUAD = {"question": "question", "answer": "answers", "context": "context", "id": "id", "answerable": "isimpossible"}
_HALUEVAL = {"question": "question", "answer": "rightanswer", "context": "knowledge"}
_TRIVIAQA = {"question": "question", "answer": "answer", "context": "entitypages", "id": "questionid"}
_HOTPOTQA = {"question": "question", "answer": "answer", "context": "context", "id": "id"}
_BIOASQ = {"question": "body", "answer": "exactanswer idealanswer", "context": "snippets", "id": "id"}

LAYOUTS = [
    Layout("squad2", "context question answers", _squad, _SQUAD, _is_squad2, spare="plausibleanswers"),
    Layout("squad", "context question answers", _squad, _SQUAD, _is_squad),
    Layout(
        "halueval",
        "knowledge question rightanswer hallucinatedanswer",
        _halueval,
        _HALUEVAL,
        spare="hallucinatedanswer",
    ),
    Layout("triviaqa", "questionid question questionsource", _triviaqa, _TRIVIAQA, gives_context=False, repeats=True),
    Layout("triviaqa", "question dpraliases", _triviaqa_dpr, {"question": "question", "answer": "dpraliases"}),
    Layout("hotpotqa", "question", _hotpotqa, _HOTPOTQA, _is_hotpotqa, gives_context=False, spare="supportingfacts"),
    Layout("nq_open", "question answer", dict, {"question": "question", "answer": "answer"}, _is_nq_open),
    Layout(
        "svamp",
        "body question equation answer",
        _svamp,
        {"question": "body question", "answer": "answer", "id": "id"},
        label_rule="numeric",
    ),
    Layout("bioasq", "id type body", _bioasq, _BIOASQ, _is_bioasq, gives_context=False, spare="documents"),
]
