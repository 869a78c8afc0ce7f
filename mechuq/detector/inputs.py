"""What `Detector.score` is given: one question or a batch, as texts, chats or token ids."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from itertools import dropwhile
from numbers import Integral
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.data import Example, lone_example
from mechuq.engine.case import Case
from mechuq.engine.model import Model
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.model.checks import require_in_vocabulary
from mechuq.model.decoding import Draft
from mechuq.model.prompts import Prompt


class Asked(NamedTuple):
    """Token ids as a `question` are the whole prompt."""

    question: Any
    context: str | None = None
    answer: Any = None

    @property
    def is_ids(self) -> bool:
        return _is_ids(self.question)


def is_batch(question: Any) -> bool:
    """A chat, a request and a row of token ids are each one question."""
    question = _rows(question)
    is_list = isinstance(question, list | tuple) and len(question) > 0
    return is_list and not _is_ids(question) and not (isinstance(question[0], Mapping) and _is_turn(question[0]))


def each_asked(question: Any, context: Any, answer: Any) -> list[Asked]:
    """In a batch, one context may serve all the questions."""
    questions, contexts, answers = _rows(question), _rows(context), _rows(answer)
    if not is_batch(questions):
        return [Asked(questions, contexts, answers)]
    contexts = [contexts] * len(questions) if isinstance(contexts, str | None) else contexts
    if answers is None or (len(questions) == 1 and (isinstance(answers, str) or _is_ids(answers))):
        answers = [answers] * len(questions)
    for name, given in (("context", contexts), ("answer", answers)):
        if not isinstance(given, list | tuple) or len(given) != len(questions) or _is_ids(given):
            raise MechuqError(f"A batch of {len(questions)} questions takes a list with one {name} for each.")
    return [Asked(*map(_rows, parts)) for parts in zip(questions, contexts, answers, strict=True)]


def require_unpadded(model: Model, question: Any) -> None:
    """A tensor does not say which ids are padding, but some rows then begin or end with it, and others do not."""
    if getattr(question, "ndim", 0) == 2 and question.shape[1]:
        for column in (0, -1):
            if len({token in _padding(model) for token in question[:, column].tolist()}) > 1:
                raise MechuqError("These ids are padded: give the tokenizer's whole output, with its attention mask.")


def case_of(session: Session, asked: Asked) -> Case:
    question, context, answer = asked
    if not (isinstance(answer, str | None) or answer == [] or _is_ids(answer)):
        raise MechuqError(f"One question takes one answer, as a text or token ids, and not {answer!r:.60}.")
    text = answer if isinstance(answer, str) else None
    if not _is_ids(question):
        case = Case(session, lone_example(question, context, text))
    elif context:
        raise MechuqError("Token ids are the whole prompt, so they take no context.")
    else:
        require_in_vocabulary(session.model.lens, question, "The prompt")
        case = case_of_ids(session, torch.tensor(question, dtype=torch.long), text)
    if not isinstance(answer, str | None):
        if case.example.response is not None:
            raise MechuqError("The chat ends with the assistant's answer, so no other answer can be given.")
        require_in_vocabulary(session.model.lens, answer, "The answer")
        draft = Draft(session.model.text, session.model.stop_ids, session.decoding.of_a_whole_reply())
        draft.extend(without_trailing([*map(int, answer)], _padding(session.model)))
        case.ledger.enter("answer", replace(draft, ended=True).answer())
    return case


def case_of_ids(session: Session, ids: Int[Tensor, " pos"], response: str | None = None) -> Case:
    text, prompter = session.model.text, session.prompter
    example = Example("", text.decode(ids.tolist()), templated=True)
    if response is not None:  # whose first word may take a space from the prompt's end
        unanswered, example = prompter.prompt(example), replace(example, response=response)
        ids = ids[: len(ids) - len(unanswered.ids) + len(prompter.prompt(example).ids)]
    case, has_bos = Case(session, example), ids[0] == text.tokenizer.bos_token_id
    case.ledger.enter("prompt", Prompt(ids, question=range(int(has_bos), len(ids))))
    return case


def without_trailing(ids: list[int], padding: Container[int]) -> list[int]:
    return [*dropwhile(padding.__contains__, reversed(ids))][::-1]


def _padding(model: Model) -> frozenset[int]:
    return model.stop_ids | {model.tokenizer.pad_token_id} - {None}


def _rows(given: Any) -> Any:
    """Tensors, arrays and a tokenizer's output as lists, without their padding."""
    if isinstance(given, Mapping) and "input_ids" in given:
        ids, mask = _rows(given["input_ids"]), _rows(given.get("attention_mask"))
        if mask is None:
            return ids
        return _unpadded(ids, mask) if _is_ids(ids) else [*map(_unpadded, ids, mask)]
    return given.tolist() if hasattr(given, "tolist") else given


def _unpadded(ids: Iterable[int], mask: Iterable[int]) -> list[int]:
    return [token for token, is_real in zip(ids, mask, strict=True) if is_real]


def _is_ids(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) > 0 and all(isinstance(item, Integral) for item in given)


def _is_turn(item: Mapping[str, Any]) -> bool:
    return not item.keys() & {"messages", "input_ids"}
