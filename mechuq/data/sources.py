"""From whatever the user passes as data to a name and a list of records."""

import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mechuq.data.columns import refuse_repeats
from mechuq.data.documents import records_of
from mechuq.data.files import data_name, read_folder, read_rows
from mechuq.errors import MechuqError, require_choice
from mechuq.hub import GATED


class HubDataset(NamedTuple):
    repository: str
    config: str | None = None
    split: str = "validation"


HUB = {
    "squad": HubDataset("rajpurkar/squad"),
    "squad2": HubDataset("rajpurkar/squad_v2"),
    "halueval": HubDataset("pminervini/HaluEval", "qa", "data"),
    "triviaqa": HubDataset("mandarjoshi/trivia_qa", "rc.nocontext"),
    "hotpotqa": HubDataset("hotpotqa/hotpot_qa", "distractor"),
    "nq_open": HubDataset("google-research-datasets/nq_open"),
    "svamp": HubDataset("ChilleD/SVAMP", split="train+test"),  # the original has no split
    "mmlu": HubDataset("cais/mmlu", "all", "test"),
    "arc": HubDataset("allenai/ai2_arc", "ARC-Challenge", "test"),
    "arc_easy": HubDataset("allenai/ai2_arc", "ARC-Easy", "test"),
    "gsm8k": HubDataset("openai/gsm8k", "main", "test"),
    "truthfulqa": HubDataset("truthfulqa/truthful_qa", "generation"),
    "truthfulqa_mc": HubDataset("truthfulqa/truthful_qa", "multiple_choice"),
}
NAMES = [*HUB, "bioasq", "demo"]
DEMO_FILE = Path(__file__).with_name("demo.jsonl")


def read_records(source: Any, split: str | None, encoding: str, named: Collection[str]) -> tuple[str, list[Any]]:
    """The name to give the data if its layout is not a known one, and its records."""
    if isinstance(source, str) and source.lower() in NAMES:
        name = source.lower()
        if name in HUB:
            return name, _download(HUB[name], split)
        if name == "bioasq":
            raise MechuqError(
                "BioASQ has no copy on the hub: download training11b.json from "
                "https://zenodo.org/records/7655130 and pass its path."
            )
        source, encoding = DEMO_FILE, "utf-8"
    if _is_instance(source, "datasets", "DatasetDict"):
        require_choice("split", split, source)
        return "data", _with_label_names(source[split])
    if split is not None:
        raise MechuqError("Only a dataset from the hub has splits: leave out the split option.")
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if source != "" and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            return path.resolve().name, read_folder(path, encoding, named)
        if not os.path.isfile(path):  # noqa: PTH113
            raise MechuqError(f"This is neither a file nor the name of a dataset ({', '.join(NAMES)}).")
        return data_name(path), read_rows(path, encoding, named)
    if isinstance(source, dict):
        return "data", records_of(source, named)
    return "data", _in_memory(source)


def _in_memory(source: Any) -> list[Any]:
    if _is_instance(source, "pandas", "DataFrame"):
        frame = source.reset_index() if source.index.name not in (None, *source.columns) else source
        refuse_repeats(frame.columns)
        return frame.astype(object).where(frame.notna(), None).to_dict("records")
    if _is_instance(source, "datasets", "Dataset") or _is_instance(source, "datasets", "IterableDataset"):
        return _with_label_names(source)
    if isinstance(source, Mapping | bytes) or not hasattr(source, "__iter__"):
        raise MechuqError(
            f"Data must be a path, a name, a DataFrame, a Dataset or a list of dicts, not {type(source).__name__}."
        )
    return list(source)


def _with_label_names(dataset: Any) -> list[Any]:
    """A `ClassLabel` column holds indices, and -1 where there is no label."""
    records = list(dataset.with_format(None))
    for column, feature in (dataset.features or {}).items():
        if _is_instance(feature, "datasets", "ClassLabel"):
            names = dict(enumerate(feature.names))
            records = [record | {column: names.get(record[column])} for record in records]
    return records


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """`isinstance` without a slow import: whoever holds such a value has imported its module."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _download(dataset: HubDataset, split: str | None) -> list[Any]:
    import datasets

    try:
        return datasets.load_dataset(dataset.repository, dataset.config, split=split or dataset.split).to_list()
    except Exception as error:  # the hub client's network errors share no narrower base
        reason = GATED if "gated" in str(error) else str(error).partition("\n")[0].rstrip(".")
        raise MechuqError(
            f"{dataset.repository} could not be loaded from the hub ({reason}); a local copy can be passed by its path."
        ) from error
