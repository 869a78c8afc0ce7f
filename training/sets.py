"""The labelled responses, source by source. The samples are as large as a few hours on a CPU allow."""

import gzip
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

import mechuq
from mechuq.data import Example, seed_for
from mechuq.data.benchmarks import DESCRIBE, SUMMARISE
from mechuq.methods.source import Source

QA, CHOSEN_QA, SUMMARIES, DATA_TO_TEXT = RAGTRUTH = ("QA", "QA, chosen for errors", "Summaries", "Data-to-text")
SUMMEDITS_RESPONSES = 20  # for each document
DEFACTO_SOURCES = 400
QUINTD_SOURCES = {"wikidata": 30, "ice_hockey": 8, "gsmarena": 4}
D2T_EVAL_SOURCES = {"d2t-football": 6, "d2t-gsmarena": 6, "d2t-openweather": 6}
_WORD = re.compile(r"\w+(?:[.,]\d+)*")


@dataclass(frozen=True, eq=False)
class Response:
    """`spans` are unsupported, and `contradicted` says which of them the source denies, where the data tells."""

    text: str
    spans: list[tuple[int, int]]
    contradicted: list[bool] | None = None
    writer: str = ""


@dataclass(frozen=True, eq=False)
class Item:
    """A source with its responses. `task` is a part of the dataset, and items of one `group` stay in one fold."""

    dataset: str
    task: str
    group: str
    source: Source
    responses: list[Response]

    @property
    def is_development(self):
        return is_development(self.group)


def is_development(group):
    """A third of the sources, on which the design was chosen. They train the probe, and are in no reported score."""
    return seed_for(0, "development", group) % 3 == 0


def labelled_by_people(data):
    data = Path(data)
    return [
        *ragtruth(data / "ragtruth"),
        *summedits(data / "summedits"),
        *defacto(data / "defacto"),
        *data_to_text("Quintd", data / "quintd", QUINTD_SOURCES),
        *data_to_text("D2T-Eval", data / "d2t_eval", D2T_EVAL_SOURCES),
    ]


def ragtruth(folder):
    for path in sorted(folder.glob("*.jsonl")):
        answers = [one for record in records_in(path) for one in record.get("responses", [record])]
        by_source = defaultdict(list)
        for example, answer in zip(mechuq.read_examples(path), answers, strict=True):
            by_source[example.group].append((example, answer.get("labels") or answer.get("hall_info") or []))
        for group, own in by_source.items():
            first, qa = own[0][0], QA if path.name.startswith("QA-test") else CHOSEN_QA
            task = {SUMMARISE: SUMMARIES, DESCRIBE: DATA_TO_TEXT}.get(first.question, qa)
            yield Item("RAGTruth", task, group, Source.of(first), [_with_kinds(*each) for each in own])


def _with_kinds(example, labels):
    spans = [(label["start"], label["end"]) for label in labels]
    kinds = ["Conflict" in (label.get("label_type") or label["meta"]["label_type"]) for label in labels]
    return Response(example.response_lead + example.response, spans, kinds, example.writer)


def summedits(folder):
    for record in records_in(folder / "four_domains.jsonl.gz"):
        name = record["source_id"]
        responses = [
            Response(one["response"], [] if one["consistent"] else changed(one["response"], one["original"]))
            for one in sample(record["responses"], SUMMEDITS_RESPONSES, lambda one: one["response"])
        ]
        yield Item("SummEdits", name.partition("-")[0], name, _source(record["source"]), responses)


def defacto(folder):
    """A summary that has an error comes with its correction."""
    for record in sample(records_in(folder / "all.jsonl.gz"), DEFACTO_SOURCES, lambda one: one["source_id"]):
        responses = [Response(record["response"], [])]
        if record["has_error"]:
            wrong = Response(record["response"], changed(record["response"], record["corrected"]))
            responses = [wrong, Response(record["corrected"], [])]
        yield Item("DeFacto", "DeFacto", record["source_id"], _source(record["source"]), responses)


def data_to_text(dataset, folder, counts):
    records = records_in(folder / "test.jsonl.gz")
    for domain, count in counts.items():
        own = [one for one in records if one["source_id"].replace("-", "_").startswith(domain.replace("-", "_"))]
        for record in sample(own, count, lambda one: one["source_id"]):
            source = record["source"]
            if isinstance(source, str):  # Quintd has the whole prompt
                source = source.split("```")[1].strip()
            responses = [Response(one["response"], one["spans"], writer=one["model"]) for one in record["responses"]]
            yield Item(dataset, dataset, record["source_id"], _source(source), responses)


def changed(text, right):
    """The words of `text` that the `right` one lacks, or else those beside what was cut from it."""
    words = list(_WORD.finditer(text))
    matcher = SequenceMatcher(None, [word[0].lower() for word in words], _WORD.findall(right.lower()), autojunk=False)
    edits = [(first, last) for kind, first, last, *_ in matcher.get_opcodes() if kind != "equal"]
    wrong = [(first, last) for first, last in edits if first < last]
    wrong = wrong or [(max(first - 1, 0), min(last + 1, len(words))) for first, last in edits] or [(0, len(words))]
    return [(words[first].start(), words[last - 1].end()) for first, last in wrong]


def sample(records, count, name):
    """A larger sample holds every smaller one."""
    return sorted(records, key=lambda one: seed_for(0, "sample", name(one)))[:count]


def _source(context):
    return Source.of(Example("", "", context if isinstance(context, str) else json.dumps(context)))


def records_in(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
