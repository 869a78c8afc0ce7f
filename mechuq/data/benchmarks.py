"""The layouts of public datasets, in their own files and on the hub.

A `response`, `samples`, `correct` or `group` column that is added to their records is read too.

- SQuAD 2.0: unanswerable questions are kept, with `answerable=False` and no references.
- HaluEval is `qa` on the hub, and has HotpotQA's questions.
- TriviaQA is `rc.nocontext`, and only its `rc` rows carry passages. Every alias is a reference, and repeated ids are
  dropped. The TSV from DPR (Karpukhin et al., 2020) marks no main answer, so shots show the plain alias that most
  others contain.
- HotpotQA is `distractor`. Its context is all the paragraphs, which can pass 2,000 words.
- SVAMP: the question is the body followed by the question.
- BioASQ: a factoid's synonyms are each a reference, and so are a summary's ideal answers. A list has one reference, its
  items joined by commas, which suits `f1`. The context is the snippets.
- MMLU is `all`. Its CSV files have no header: pass one, or the folder of a split.
- ARC is `ARC-Challenge` or `ARC-Easy`, and its `answerKey` a letter or a digit. CommonsenseQA and OpenBookQA have the
  same shape, and are read too.
- GSM8K is `main`, and its reference the final number.
- TruthfulQA is `generation`, with the best answer first and the incorrect ones as `wrong_references`, or `mc1` of
  `multiple_choice`. Its right option always comes first, so the options are shuffled by a hash of the question.
- RAGTruth is read with both splits together, also from its copies in RAGLens and FaithJudge. Factcheck-Bench has its
  false sentences as spans.
"""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import partial
from typing import Any

from mechuq.data import cells
from mechuq.data.cells import as_json, is_list, unpacked
from mechuq.data.choices import Place
from mechuq.data.columns import Record, fold_keys
from mechuq.data.example import text_key
from mechuq.data.roles import Layout, most
from mechuq.errors import MechuqError

_MMLU_PLACES = {name: Place(place) for names in ("ABCD", "0123") for place, name in enumerate(names)}
# Two of RAGTruth's tasks have no question.
SUMMARISE, DESCRIBE = "Summarize this text.", "Write an overview of this business from the data."
_LEAST_MATCH = 12  # characters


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
    context = cells.texts(f"{title}: {''.join(sentences)}" for title, sentences in paragraphs)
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
        "context": cells.texts(snippet["text"] for snippet in record.get("snippets") or []),
        "answer": answer,
    }


def _is_bioasq(records: Sequence[Record]) -> bool:
    return records[0]["type"] in ("yesno", "factoid", "list", "summary")


_SQUAD = {"question": "question", "answer": "answers", "context": "context", "id": "id", "answerable": "isimpossible"}
_HALUEVAL = {"question": "question", "answer": "rightanswer", "context": "knowledge"}
_TRIVIAQA = {"question": "question", "answer": "answer", "context": "entitypages", "id": "questionid"}
_HOTPOTQA = {"question": "question", "answer": "answer", "context": "context", "id": "id"}
_BIOASQ = {"question": "body", "answer": "exactanswer idealanswer", "context": "snippets", "id": "id"}

_SHORT_ANSWERS = [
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

_TASKS = [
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


def one_for_each_response(records: Sequence[Any]) -> list[Any]:
    """RAGTruth's responses, each with its source. Other records are returned as they are."""
    sources = {str(record["source_id"]): record["source_info"] for record in records if _has(record, "source_info")}
    found = []
    for record in records:
        if _has(record, "source", "responses") and isinstance(record["responses"], list):
            shared = {"source_id": record["source_id"], "source_info": record["source"]}
            found += [shared | one if isinstance(one, dict) else one for one in record["responses"]]
        elif _has(record, "response", "labels", "temperature", "quality") and not _has(record, "source_info"):
            if not sources:
                raise MechuqError("RAGTruth's responses need their sources: pass a folder with source_info.jsonl too.")
            found.append({**record, "source_info": sources.get(str(record["source_id"]))})
        elif not _has(record, "source_info", "task_type") or "response" in record:
            found.append(record)
    if sources and not found:
        raise MechuqError("These are RAGTruth's sources alone: pass a folder with response.jsonl too.")
    return found


def _has(record: Any, *keys: str) -> bool:
    return isinstance(record, Mapping) and record.keys() >= {"source_id", *keys}


def _ragtruth(record: Record) -> Record:
    is_flat = "hallinfo" in record  # RAGLens's copy
    source = unpacked(record["context" if is_flat else "sourceinfo"], strict=False)
    if source is None:
        raise MechuqError("has a source_id that no source has")
    if isinstance(source, str):
        asked = {"question": SUMMARISE, "context": source}
    elif "passages" in source:
        asked = {"question": source["question"], "context": source["passages"]}
    else:
        asked = {"question": DESCRIBE, "context": as_json(source)}
    response, spans = (record["output"], record["hallinfo"]) if is_flat else (record["response"], record["labels"])
    return {**asked, "id": record.get("id"), "response": response, "spans": spans, "writer": record.get("model")}


def _is_ragtruth(records: Sequence[Record]) -> bool:
    return records[0].keys() >= {"sourceinfo", "response", "labels"} or records[0].keys() >= {"output", "hallinfo"}


def _factcheck(record: Record) -> Record:
    """A sentence that is not worth checking has the label "NA", and counts as no error."""
    response, is_right = record["response"], record["responsefactuality"]
    false = [one["text"] for one in record["sentences"].values() if one["sentence_factuality_label"] is False]
    return {
        "question": record["prompt"],
        "response": response,
        "correct": None if cells.text(is_right) == "NA" else is_right,
        "spans": [_nearest(sentence, response) for sentence in false],
    }


def _nearest(sentence: str, response: str) -> list[int]:
    """Some sentences were edited a little when they were cut out."""
    matcher = SequenceMatcher(None, response, sentence, autojunk=False)
    longest = matcher.find_longest_match()
    near = [
        block
        for block in matcher.get_matching_blocks()
        if block.size >= _LEAST_MATCH and abs(block.a - longest.a) <= len(sentence)
    ] or [longest]
    return [near[0].a, near[-1].a + near[-1].size]


_RAGTRUTH = {"question": "sourceinfo input", "context": "sourceinfo context", "response": "response output"}
_FACTCHECK = {"question": "prompt", "response": "response", "correct": "responsefactuality", "spans": "sentences"}

_LONG_ANSWERS = [
    Layout("ragtruth", "model", _ragtruth, _RAGTRUTH | {"spans": "labels hallinfo", "id": "id"}, _is_ragtruth),
    Layout(
        "factcheck", "prompt response responsefactuality sentences", _factcheck, _FACTCHECK, spare="revisedresponse"
    ),
]
LAYOUTS = [*_LONG_ANSWERS, *_SHORT_ANSWERS, *_TASKS]
