"""Examples that bring their own prompt, as a chat or already in the model's format."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mechuq.data import Example
from mechuq.data.chats import read_chat, read_tools, text_of
from mechuq.errors import MechuqError
from mechuq.text.tasks import with_options

Message = dict[str, Any]
MARK = "\U000ffffd"  # stands in for a text, to show where a template puts it


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def lone_example(
    question: str | Sequence[Message] | Mapping[str, Any], context: str | None = None, answer: str | None = None
) -> Example:
    """An example from a question, from a chat, or from a request with `messages` and `tools`."""
    context = (context or "").strip() or None
    if isinstance(question, str):
        if not question.strip():
            raise MechuqError("The question is empty.")
        return Example("", question.strip(), context, response=answer)
    request = question if isinstance(question, Mapping) else {"messages": question}
    try:
        chat = read_chat(request.get("messages"))
    except MechuqError as error:
        raise MechuqError(f"A question is a text, or a list of messages with a role and a content: {error}") from error
    if chat[-1]["role"] == "assistant":
        if answer is not None:
            raise MechuqError("The chat ends with the assistant's answer, so no other answer can be given.")
        if chat[-1].get("tool_calls"):
            raise MechuqError("The chat ends with a call of a tool, and not with an answer: add the tool's result.")
        answer = text_of(chat.pop())
    if not any(turn["role"] == "user" for turn in chat):
        raise MechuqError("The chat has no message from a user.")
    asked = text_of(chat[_last_user_turn(chat)])
    return Example("", asked, context, messages=chat, response=answer, tools=read_tools(request.get("tools")))


def completed(example: Example) -> list[Message]:
    """The example's chat. Its last user turn gains the context and the options, unless the chat holds them."""
    chat = list(example.messages or [])
    if not example.context and not example.choices:
        return chat
    last, said = _last_user_turn(chat), "\n".join(map(text_of, chat))
    asked = text_of(chat[last])
    if example.choices and not holds(said, example.choices):
        asked = with_options(asked, example.choices)
    if example.context and not holds(said, example.context.splitlines()):
        asked = f"Context: {example.context}\n\n{asked}"
    chat[last] = {**chat[last], "content": asked}
    return chat


def holds(text: str, parts: Sequence[str]) -> bool:
    """Whether every part is in the text, whatever its spacing."""
    spaced = " ".join(text.split())
    return all(" ".join(part.split()) in spaced for part in parts)


def require_held(example: Example) -> None:
    """A templated prompt has no place to put a context in."""
    if example.context and not holds(example.question, example.context.splitlines()):
        raise MechuqError(
            f"The templated prompt {example.question!r:.60} is used verbatim, and does not hold its context: "
            "put that in the prompt, or leave it out."
        )


def with_marked_context(example: Example) -> Example:
    context = example.context or ""
    if example.templated:
        return replace(example, question=example.question.replace(context, MARK, 1), context=None)
    if example.messages is None:
        return replace(example, context=MARK)
    chat = completed(example)
    for index in reversed(range(len(chat))):
        if context in (said := text_of(chat[index])):
            chat[index] = {**chat[index], "content": said.replace(context, MARK, 1)}
            break
    return replace(example, messages=chat, context=None, choices=None)


def with_marked_question(example: Example) -> Example:
    """The mark takes the place of the options too."""
    if example.messages is None:
        return replace(example, question=MARK, choices=None)
    chat = completed(example)
    last = _last_user_turn(chat)
    whole, own = text_of(chat[last]), text_of(completed(replace(example, context=None))[last])
    chat[last] = {**chat[last], "content": whole.removesuffix(own) + MARK}
    return replace(example, messages=chat, context=None, choices=None)


def _last_user_turn(chat: Sequence[Message]) -> int:
    return max((index for index, turn in enumerate(chat) if turn["role"] == "user"), default=len(chat) - 1)
