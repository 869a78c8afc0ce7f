import gzip
import json

import pytest

import mechuq
from benchmarks.combined.features import FILES as DEVELOPMENT_SETS
from studies.fetch_data import FILES, PROMPTS, fetch
from studies.half_known import HALF_KNOWN
from tests.study.test_checked_in_studies import STUDIES


def squad(*lengths):
    return {"version": "2", "data": [{"title": "T", "paragraphs": [{"context": "é" * each} for each in lengths]}]}


def halueval(*lengths):
    return "".join(json.dumps({"knowledge": "é" * each}) + "\n" for each in lengths)


SERVED = {
    "ioi": "import torch\nNAMES = ['Ada']\nOTHER = torch.zeros(1)",
    "comp_mech": "[1, 2]",
    "triviaqa": "0\r\n1\n2\n3\n4\n",
    "hotpotqa": "[0, 1, 2, 3]",
    "halueval": halueval(*range(1001)),
    "squad": json.dumps(squad(641, 640, 1)),
    "squad2": json.dumps(squad(641, 1, 640, 2, 3)),
}


@pytest.fixture
def server(tmp_path):
    for name, (source, _) in (FILES | PROMPTS).items():
        path = tmp_path / "server" / source
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(SERVED.get(name.partition("/")[0], name).encode())
    return (tmp_path / "server").as_uri()


def test_it_fetches_what_the_study_reads(server, tmp_path):
    fetch(tmp_path / "data", server)
    study = mechuq.read_study(STUDIES / "replication.toml", tmp_path / "out", tmp_path)
    others = {str(tmp_path / "data" / name) for name in [*PROMPTS, *DEVELOPMENT_SETS.values()]}
    read = {entry.data for entry in study.entries if entry.data} - {str(tmp_path / "data" / HALF_KNOWN)}
    assert read | others == set(map(str, tmp_path.glob("data/*/*")))
    found = {path.parent.name: path.read_bytes() for path in tmp_path.glob("data/*/*.*")}
    assert found["nq_open"] == b"nq_open/NQ-open.dev.jsonl" and found["triviaqa"] == b"0\r\n4\n"
    assert json.loads(found["hotpotqa"]) == [0, 3] and json.loads(found["ioi"]) == {"NAMES": ["Ada"]}
    assert json.loads(found["squad"]) == squad(641, 640, 1) and json.loads(found["squad2"]) == squad(641, 640, 3)
    assert gzip.decompress(found["comp_mech"]) == b"1\n2\n"
    assert found["halueval"].decode() == halueval(*range(1000))


def test_files_that_are_there_need_no_server(server, tmp_path):
    fetch(tmp_path / "data", server)
    (own := tmp_path / "data/nq_open/NQ-open.dev.jsonl").write_text("mine")
    fetch(tmp_path / "data", (tmp_path / "gone").as_uri())
    assert own.read_text() == "mine"
