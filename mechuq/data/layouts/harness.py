"""The files that lm-evaluation-harness writes with `--log_samples`."""

from collections.abc import Mapping
from typing import Any

from mechuq.data import cells
from mechuq.data.chats import is_chat
from mechuq.data.example import MOST_OPTIONS, option_letter
from mechuq.data.layouts.layout import Layout, Record
from mechuq.data.options import Place, read_options
from mechuq.data.written import is_list, unpacked
from mechuq.errors import MechuqError

_LETTERS = [option_letter(place) for place in range(MOST_OPTIONS)]


def _sample(record: Record) -> Record:
    # Each request is a prompt and one more argument. Older versions write them as lists.
    requests = [_values(request) for request in _values(record["arguments"])]
    prompt = requests[0][0]
    doc = record["doc"] if isinstance(record.get("doc"), Mapping) else {}
    row = {"id": record["docid"], **_prompt(prompt)}
    if not is_list(record["resps"][0][0]):
        return {**row, **_reference(record["target"], doc), "response": record["resps"][0]}
    # Mutual information scores each option a second time, after no prompt.
    scored = [(ask[1], reply[0][0]) for ask, reply in zip(requests, record["resps"], strict=True) if ask[0] == prompt]
    return {**row, **_likeliest(scored, record["target"], doc)}


def _prompt(prompt: Any) -> Record:
    """A chat API's prompt is logged as JSON. Any other is the very text that the model read."""
    (prompt,) = prompt if is_list(prompt) and not is_chat(prompt) else [prompt]
    return {"messages": prompt} if is_chat(unpacked(prompt, strict=False)) else {"question": prompt, "templated": True}


def _reference(target: Any, doc: Record) -> Record:
    solution = doc.get("answer")
    if isinstance(solution, str) and cells.worked_answer(solution.strip()):
        return {"answer": solution}
    letter = target.strip("() ") if isinstance(target, str) else ""
    options = _doc_options(doc) if letter in _LETTERS else []
    return {"choices": options, "answer": Place(_LETTERS.index(letter))} if options else {"answer": target}


def _likeliest(scored: list[tuple[str, Any]], target: Any, doc: Record) -> Record:
    """The response is the continuation with the highest log-likelihood, as for the harness's `acc`."""
    if len(scored) < 2:
        raise MechuqError("scores a given text, and holds neither a written answer nor options after one prompt")
    options = [cells.text(continuation) for continuation, _ in scored]
    chosen = max(range(len(scored)), key=lambda place: float(scored[place][1]))
    right = [Place(name) if name.isdecimal() and int(name) < len(options) else name for name in cells.answers(target)]
    several = doc.get("mc2_targets") or {}
    if cells.texts(several.get("choices", [])) == cells.texts(options):  # TruthfulQA's mc2, whose target is always 0
        right = [Place(place) for place, label in enumerate(several["labels"]) if cells.truth(label)]
    are_letters = [option.strip("()") for option in options] == _LETTERS[: len(options)]
    texts = _doc_options(doc) if are_letters else []
    return {"choices": texts if len(texts) == len(options) else options, "answer": right, "response": options[chosen]}


def _doc_options(doc: Record) -> list[str]:
    given = doc.get("choices") or doc.get("options")
    return (read_options(given) or []) if isinstance(given, list | Mapping) else []


def _values(arguments: Any) -> list[Any]:
    return list(arguments.values() if isinstance(arguments, Mapping) else arguments)


_COLUMNS = {"question": "arguments", "answer": "target doc", "response": "resps", "id": "docid"}

# A question has one line for each of the task's filters.
LAYOUTS = [Layout("", "docid target arguments resps", _sample, _COLUMNS, repeats=True)]
