"""From an example to tokens: an instruction, worked examples and a query, and the response that follows them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

import regex
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechuq.data import Example
from mechuq.data.example import require_usable
from mechuq.errors import MechuqError, require_choice
from mechuq.model import chats
from mechuq.model.chat_template import THINK_END, Template, opens_reasoning
from mechuq.model.chats import MARK, Message, message
from mechuq.model.decoding import Answer, Decoding
from mechuq.model.tasks import PromptStyle, task_name, worked_answer
from mechuq.model.tokens import Text

SPANS = ("query", "context", "question", "prompt")
# The last character of a text and the first of its continuation, between which writing puts a space.
_SPACED = regex.compile(r"[\w.,:;!?)\]%][^\s.,:;!?)\]}%'’\p{Han}\p{Hiragana}\p{Katakana}，。]")
_FIRST_WORDS = 64  # characters of a response, which settle how it joins its prompt


@dataclass(frozen=True)
class Prompt:
    """Token ids, and the positions of the context and the question among them."""

    ids: Int[Tensor, " pos"]
    context: range = range(0)
    question: range = range(0)
    shortened: bool = False

    @property
    def query_start(self) -> int:
        """What comes before this position is the same for every example of a run."""
        return min((span.start for span in (self.context, self.question) if span), default=0)

    def mask(self, span: str) -> Bool[Tensor, " pos"]:
        require_choice("noise span", span, SPANS)
        mask = torch.full(self.ids.shape, span == "prompt")
        for name, positions in (("context", self.context), ("question", self.question)):
            mask[positions.start : positions.stop] |= span in (name, "query")
        if not mask.any():
            raise MechuqError(f"This prompt has no {span} to put noise on: choose another span.")
        return mask


class Prompter:
    """Builds prompts for one model. `today` is pinned, since some chat templates write the date.

    With `prose`, a templated prompt is a text that its response continues, and not a prompt in the model's format.
    """

    def __init__(
        self,
        text: Text,
        style: PromptStyle | None = None,
        shots: Sequence[Example] = (),
        today: date | None = None,
        prepend_bos: bool | None = None,
        prose: bool = False,
    ) -> None:
        if prepend_bos is not None and text.has_chat:
            raise MechuqError("This model's chat template says how a prompt starts, so prepend_bos cannot be given.")
        if prepend_bos and text.tokenizer.bos_token_id is None:
            raise MechuqError("This model's tokenizer has no BOS token to prepend.")
        self._adds_bos = text.adds_bos if prepend_bos is None else prepend_bos
        self.text, self.style, self.shots, self.today = text, style or PromptStyle(), shots, today or date.today()
        self.template, self._prose = Template(text, self.today), prose

    def prompt(self, example: Example) -> Prompt:
        """The tokens before the answer. With those of a given response, they are the tokens of the whole chat."""
        require_usable(example, "The question")
        fitted = self.fitted(example)
        return replace(self._whole(fitted), shortened=fitted is not example)

    def answer(self, example: Example, decoding: Decoding | None = None) -> Answer:
        """The example's `response`. All of it is scored, and its text is what follows `answer_after`."""
        response = example.response or ""
        after = (decoding or Decoding()).after_reasoning(response)
        text = (response if after is None else after).strip()
        ids = self.text.encode_after(*self._prompt_and_reply(self.fitted(example)))[1] if text else []
        return Answer(text, torch.tensor(ids, dtype=torch.long))

    def answered(self, example: Example, response: str, decoding: Decoding | None = None) -> tuple[Prompt, Answer]:
        """The prompt and the answer, had the example come with this response."""
        example = replace(example, response=response)
        return self.prompt(example), self.answer(example, decoding)

    def reasons_first(self, example: Example) -> bool:
        """Whether the model, answering by itself, reasons before it answers."""
        return self.style.thinking or opens_reasoning(self._rendered(example, thinking=False))

    def require_answerable(self, example: Example, decoding: Decoding) -> None:
        """Refuse to take the first line of a model's reasoning for its answer."""
        if not decoding.answer_after and not decoding.multiline and opens_reasoning(self._rendered(example, False)):
            raise MechuqError(
                f'This prompt makes the model reason first, so say what ends that, as in --answer-after "{THINK_END}".'
            )

    def fitted(self, example: Example) -> Example:
        """The example with as much of its context as `max_prompt_tokens` leaves room for."""
        most = self.style.max_prompt_tokens
        while most and (excess := len((prompt := self._whole(example)).ids) - most) > 0:
            context, tokens = example.context or "", len(prompt.context)
            if excess >= tokens or not (kept := context[: len(context) * (tokens - excess) // tokens]):
                raise MechuqError(
                    f"The prompt for {example.question!r:.60} has {len(prompt.ids) - tokens} tokens besides a context, "
                    f"so it cannot be shortened to {most}: use fewer shots, or a larger max_prompt_tokens."
                )
            example = replace(example, context=kept)
        return example

    def messages(self, example: Example) -> list[Message]:
        if example.messages is not None:
            return chats.completed(example)
        style = self.style
        instruction, turns = style.instruction_for(example), []
        if style.shots_in_system and self.shots:
            worked = [f"{style.query_for(shot)} {worked_answer(shot)}" for shot in self.shots]
            instruction = "\n\n".join([instruction, *worked, "Here is your question."])
        else:
            for shot in self.shots:
                turns += [message("user", style.query_for(shot)), message("assistant", worked_answer(shot))]
        system = [message("system", instruction)] if instruction else []
        return [*system, *turns, message("user", style.query_for(example))]

    def render(self, messages: Sequence[Message], labelled: bool = False, thinking: bool = False) -> str:
        """The text of a chat. For a base model, `labelled` writes out who speaks."""
        return self.template.render(messages, None, labelled, thinking)

    def chat_ids(
        self, messages: Sequence[Message], reply: str = "", after: Example | None = None
    ) -> Int[Tensor, " pos"]:
        """Any chat, followed by the first words of the model's reply. It may go on from the prompt of an example."""
        rendered = self.render(messages) if after is None else self._rendered(self.fitted(after), False, messages)
        whole = "".join(self.template.with_reply(rendered, reply))
        return torch.tensor(self._encode(whole, templated=bool(after and after.templated))[0])

    def _rendered(self, example: Example, thinking: bool, more: Sequence[Message] = ()) -> str:
        if example.templated:
            chats.require_held(example)
            return example.question + (self.template.continuation(more) if more else "")
        turns = [*self.messages(example), *more]
        return self.template.render(turns, example.tools, example.messages is not None, thinking)

    def _prompt_and_reply(self, example: Example) -> tuple[str, str]:
        response = self.text.escape(example.response or "")
        if example.templated and self._prose:
            gap = " " if _SPACED.match(example.question[-1:] + response) else ""
            return example.question, gap + response.rstrip()
        if example.templated:
            return self.template.verbatim_with_reply(self._rendered(example, False), response)
        thinking = self.style.thinking or THINK_END in response
        return self.template.with_reply(self._rendered(example, thinking), response.strip(), thinking)

    def _whole(self, example: Example) -> Prompt:
        rendered, reply = self._prompt_and_reply(example)
        ids, offsets = self._encode(rendered, example.templated)
        if reply:
            kept = max(1, len(ids) - self.text.encode_after(rendered, reply[:_FIRST_WORDS])[0])
            del ids[kept:], offsets[kept:]

        def tokens_of(marked: Example) -> range:
            """Find a text by where a mark in its place ends up, whatever the template does around it."""
            before, mark, after = self._prompt_and_reply(marked)[0].partition(MARK)
            start, stop = len(before), len(rendered) - len(after)
            inside = [i for i, (first, last) in enumerate(offsets) if mark and first < stop and last > start]
            return range(inside[0], inside[-1] + 1) if inside else range(0)

        context = tokens_of(chats.with_marked_context(example)) if example.context else range(0)
        if example.templated:  # nothing tells its question from the words around it
            has_bos = ids[0] == self.text.tokenizer.bos_token_id
            return Prompt(torch.tensor(ids), context, range(int(has_bos), len(ids)))
        marked = replace(chats.with_marked_question(example), task=task_name(example))
        return Prompt(torch.tensor(ids), context, tokens_of(marked))

    def _encode(self, rendered: str, templated: bool = False) -> tuple[list[int], list[tuple[int, int]]]:
        """With one BOS, where the model takes one."""
        (ids, offsets), bos = self.text.encode(rendered), self.text.tokenizer.bos_token_id
        while templated and ids[:2] == [bos, bos]:
            del ids[0], offsets[0]
        written = ids[:1] == [bos] or (self.text.has_chat and not templated)  # a chat template writes its own
        return ([bos, *ids], [(0, 0), *offsets]) if self._adds_bos and not written else (ids, offsets)


def prompt_line(tokens: Sequence[str], most: int = 300) -> str:
    """A prompt on one line, for a result to show. A long one loses its middle."""
    text = "".join(tokens)
    return f"Prompt: {text if len(text) <= most else f'{text[: most // 2]} … {text[-most // 2 :]}'!r}"
