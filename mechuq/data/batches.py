"""A batch's output holds no prompts. Its lines are joined with those of its input by `custom_id`."""

from collections.abc import Mapping, Sequence
from typing import Any

from mechuq.data.columns import KNOWN
from mechuq.data.layouts import fold_keys
from mechuq.data.layouts.logs import REQUEST_KEYS
from mechuq.errors import MechuqError

UNANSWERED = {"error": "the batch's output has no line for it"}


def joined(records: Sequence[Any], must_join: bool = False) -> Sequence[Any]:
    """One record for each request, with its reply. Records that are no batch's output are returned as they are."""
    outputs = [record for record in records if _is_output(record)]
    if not outputs:
        if must_join:
            raise MechuqError("This is not the output of a batch: leave out the requests option.")
        return records
    inputs = {_custom_id(record): record for record in records if _custom_id(record) and not _is_output(record)}
    answered = {_custom_id(record) for record in outputs}
    if answered.isdisjoint(inputs):
        raise MechuqError(
            "A batch's output holds no prompts, and no request has the custom_id of any of its lines: "
            "give the batch's input file with the requests option, or put the lines of both in one file."
        )
    whole = []
    for record in records:
        key = _custom_id(record)
        if _is_output(record):
            whole.append({**inputs.get(key, {"error": "the batch's input has no line for it"}), **_filled(record)})
        elif key not in answered:
            whole.append({**record, **UNANSWERED} if key else record)
    return whole


def _custom_id(record: Any) -> str:
    return str(record.get("custom_id") or "") if isinstance(record, Mapping) else ""


def _is_output(record: Any) -> bool:
    if not _custom_id(record):
        return False
    keys = fold_keys(_filled(record)).keys()
    has_prompt = any(key in REQUEST_KEYS or KNOWN.get(key) in ("question", "messages") for key in keys)
    return not has_prompt and any(isinstance(record.get(key), Mapping) for key in ("response", "error"))


def _filled(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value is not None}
