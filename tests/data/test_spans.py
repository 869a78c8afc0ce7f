import json
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from mechuq import MechuqError, read_examples

SHARED = Path(__file__).parents[3] / "shared" / "data"
ROW = {"question": "Who?", "context": "Ada did.", "response": "\n Ada and Bob did."}
LABEL = {"start": 6, "end": 13, "text": "and Bob"}


@pytest.mark.parametrize("spans", [[LABEL], [[6, 13]], [(6, 13)], ["and Bob"], [{"text": "and Bob"}]])
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_spans_in_any_form_count_the_response_as_it_was_given(tmp_path, spans, suffix):
    table, path = pd.DataFrame([ROW | {"Spans": own} for own in (spans, [], None)]), tmp_path / f"log.{suffix}"
    table.to_json(path, orient="records", lines=True) if suffix == "jsonl" else getattr(table, f"to_{suffix}")(
        path, index=False
    )
    marked, clean, unlabelled = read_examples(path)
    assert [marked.response[start:end] for start, end in marked.spans] == ["and Bob"]
    assert (marked.correct, clean.correct, clean.spans, unlabelled.correct, unlabelled.spans) == (
        False,
        True,
        [],
        None,
        None,
    )
    assert marked.response_lead + marked.response == ROW["response"]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[6, 99]], "not within 18"),
        ([[-1, 3]], "not within"),
        ([LABEL | {"text": "Bob"}], "not 'Bob'"),
        (["d"], "occurs 4 times"),
        ([7], "expected a list"),
    ],
)
def test_a_bad_span_is_named(spans, message):
    with pytest.raises(MechuqError, match=message):
        read_examples([ROW | {"spans": spans}])


def test_a_tracing_tools_spans_are_not_labels():
    assert read_examples([ROW | {"spans": [{"span_id": "a", "name": "retrieve"}]}])[0].spans is None


def test_ragtruths_official_files_are_joined(tmp_path):
    infos = [{"question": "Who?", "passages": "Ada did."}, "An article.", {"name": "Café", "stars": 4.5}]
    sources = [
        {"source_id": str(n), "task_type": "T", "source": "S", "source_info": info, "prompt": "P"}
        for n, info in enumerate(infos)
    ]
    shared = {"model": "gpt", "temperature": 0.7, "split": "test", "quality": "good", "response": ROW["response"]}
    responses = [{"id": f"r{n}", "source_id": str(n), "labels": [LABEL] * (n == 1), **shared} for n in range(3)]
    for name, records in (("response", responses), ("source_info", sources)):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    examples = read_examples(tmp_path)
    assert [one.context for one in examples] == ["Ada did.", "An article.", '{"name": "Café", "stars": 4.5}']
    assert [(one.id, one.spans, one.writer) for one in examples[:2]] == [("r0", [], "gpt"), ("r1", [[4, 11]], "gpt")]
    for name, other in (("response", "source_info"), ("source_info", "response")):
        with pytest.raises(MechuqError, match=f"folder with {other}.jsonl"):
            read_examples(tmp_path / f"{name}.jsonl")


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data")
def test_the_public_copies_have_their_published_counts():
    examples = read_examples(SHARED / "ragtruth")
    assert Counter(bool(one.spans) for one in examples) == {True: 932, False: 1493}
    assert len({one.group for one in examples}) == 405 and len({one.writer for one in examples}) == 6
    checked = read_examples(SHARED / "factcheck_bench")
    assert (len(checked), sum(len(one.spans) for one in checked)) == (94, 129)


def test_beside_references_a_column_called_spans_is_read_only_if_it_is_named():
    row = ROW | {"answer": "Ada", "spans": ["Ada"]}
    assert (read_examples([row])[0].correct, read_examples([row], columns={"spans": "spans"})[0].correct) == (
        None,
        False,
    )


def test_chats_on_one_tool_result_share_a_group():
    def chat(question, result):
        turns = [("user", question), ("tool", result), ("assistant", "Yes.")]
        return {"messages": [{"role": role, "content": text} for role, text in turns], "spans": []}

    first, second, other = read_examples([chat("Who?", "Ada."), chat("Why?", "Ada."), chat("Who?", "Bob.")])
    assert first.group == second.group != other.group
