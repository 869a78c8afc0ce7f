"""Fetch the study's files, the development sets, and the prompts of IOI, ROME and Ortu et al., into studies/data.

Each keeps its own licence: see docs/data.md.
They are public copies on GitHub, each at one commit. Most are cut down, as they were for the published results.
"""

import ast
import gzip
import json
from pathlib import Path
from urllib.request import urlopen

SERVER = "https://raw.githubusercontent.com"


def whole(content):
    return content


def every_other_paragraph(content):
    squad = json.loads(content)
    for article in squad["data"]:
        article["paragraphs"] = article["paragraphs"][::2]
    return json.dumps(squad).encode()


def first_thousand_lines(content):
    return b"".join(content.splitlines(keepends=True)[:1000])


def every_third_record(content):
    return json.dumps(json.loads(content)[::3]).encode()


def every_fourth_line(content):
    return b"".join(content.splitlines(keepends=True)[::4])


def zipped_lines(content):
    return gzip.compress("".join(json.dumps(record) + "\n" for record in json.loads(content)).encode())


def ioi_lists(content):
    """The word lists of a Python file, which is read and never run."""
    wanted = ("NAMES", "ABC_TEMPLATES", "BABA_TEMPLATES", "PLACES", "OBJECTS")
    assigned = [
        (ast.unparse(node.targets[0]), node.value) for node in ast.parse(content).body if isinstance(node, ast.Assign)
    ]
    return json.dumps({name: ast.literal_eval(value) for name, value in assigned if name in wanted}).encode()


PROMPTS = {
    "ioi/ioi_templates.json": (
        "redwoodresearch/Easy-Transformer/ea15315dd24481e9e2ac5c3ef335d82907a1dc34/easy_transformer/ioi_dataset.py",
        ioi_lists,
    ),
    "known_1000/known_1000.json": (
        "MaxLEAF3824/gpt_re/a0134700ce4c073ad92b75facb15ae180c9b3e24/data/known_1000.json",
        whole,
    ),
    "comp_mech/gpt2_prompts.jsonl.gz": (
        "francescortu/comp-mech/b66a3564381f944fd0718184189673a92589ce58/data/full_data_sampled_gpt2_with_subjects.json",
        zipped_lines,
    ),
}
FILES = {
    "squad/xquad.en.json": (
        "google-deepmind/xquad/7d30520c717524000f0d9d2f9c10a069acd9d285/xquad.en.json",
        whole,
    ),
    "halueval/qa_data.first1000.json": (
        "S1487/LLM-Halucination_/0e1b302655ea42e94242fb8b31aa83a9ccd94bbc/data/qa_data.json",
        first_thousand_lines,
    ),
    "triviaqa/unfiltered-dev.dpr.subset.tsv": (
        "castorini/anserini-tools/5b819c1a45c8a0a3ec9426f476694f44a29dfaf3/topics/topics.dpr.trivia.test.txt",
        every_fourth_line,
    ),
    "hotpotqa/hotpot_dev_v1_simplified.subset.json": (
        "ysymyth/ReAct/6bdb3a1fd38b8188fc7ba4102969fe483df8fdc9/data/hotpot_dev_v1_simplified.json",
        every_third_record,
    ),
    "squad2/dev-v2.0.subset.json": (
        "chrischute/squad/85623adeb9e6639f145081fea9cae2d8f3a26379/data/dev-v2.0.json",
        every_other_paragraph,
    ),
    "nq_open/NQ-open.dev.jsonl": (
        "google-research-datasets/natural-questions/fb26a3073b1fe636c97302890a27b491d6530130/nq_open/NQ-open.dev.jsonl",
        whole,
    ),
}
FILES |= {
    f"mmlu/test/{subject}_test.csv": (
        f"hendrycks/test/f112c7a259c48bc97cfca63fc0cf66235a5d9bcf/data/test/{subject}_test.csv",
        whole,
    )
    for subject in ("elementary_mathematics", "global_facts", "high_school_geography", "marketing", "miscellaneous")
}


def fetch(folder, server=SERVER):
    for name, (source, cut) in (FILES | PROMPTS).items():
        if not (path := folder / name).exists():
            print(f"Fetching {name}")
            with urlopen(f"{server}/{source}", timeout=60) as response:
                content = cut(response.read())
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


if __name__ == "__main__":
    fetch(Path(__file__).with_name("data"))
