"""The prompts of a reader. They are the same for every task and system, so that a probe can be carried between them."""

from datetime import date
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.grounding.source import Source
from mechuq.model.chats import MARK, message
from mechuq.model.model import Model
from mechuq.model.prompts import Prompter

Ids = Int[Tensor, " token"]

BARE_QUESTION = "Write a response."
MOST_PART_TOKENS = 4096  # attention's time grows with the square, and small models read longer texts badly
_LEAST_PART_TOKENS = 64
_OVERLAP = 1 / 16
_TODAY = date(2026, 1, 1)  # some templates write the date


class Part(NamedTuple):
    """A prompt that holds the source's tokens from the `first` on, at `positions`."""

    prompt: Ids
    positions: range
    first: int


def bare_prompt(model: Model) -> Ids:
    """Without the question too, since in many logs it cannot be told from the passages."""
    before, after = _around(model, "")
    return torch.tensor([*before, *model.text.encode(BARE_QUESTION)[0], *after])


def response_ids(model: Model, response: str) -> Ids:
    return torch.tensor(model.text.encode_answer(response), dtype=torch.long)


def in_parts(model: Model, source: Source, ids: list[int], response_tokens: int) -> list[Part]:
    """As few prompts as hold all of the source's `ids`, of equal length and overlapping a little."""
    before, after = _around(model, f"\n\n{source.question}" if ids and source.question else source.question)
    room = min(MOST_PART_TOKENS, model.window - len(before) - len(after) - response_tokens)
    if room < min(len(ids), _LEAST_PART_TOKENS):
        raise MechuqError(
            f"The response and its question have {len(after) + response_tokens} tokens, which leaves no room for the "
            f"source among the {model.window} that {model.name} can read: check the response in pieces."
        )
    size, starts = len(ids), [0]
    if len(ids) > room:
        overlap = int(room * _OVERLAP)
        count = -(-(len(ids) - overlap) // (room - overlap))
        size = -(-(len(ids) - overlap) // count) + overlap
        starts = [(len(ids) - size) * index // (count - 1) for index in range(count)]
    positions = range(len(before), len(before) + size)
    return [Part(torch.tensor([*before, *ids[start : start + size], *after]), positions, start) for start in starts]


def _around(model: Model, question: str) -> tuple[list[int], list[int]]:
    """The tokens before the source, and those between it and the response."""
    template = Prompter(model.text, today=_TODAY).template
    rendered = template.render([message("user", MARK + question)], labelled=True)
    before, _, after = template.with_reply(rendered, "Yes")[0].partition(MARK)
    bos = [model.tokenizer.bos_token_id] if model.text.adds_bos and not model.text.has_chat else []
    return [*bos, *model.text.encode(before)[0]], model.text.encode(after)[0]
