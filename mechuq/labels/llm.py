"""A language model as the judge of answers."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from mechuq.data import Example
from mechuq.errors import MechuqError
from mechuq.labels.llm_prompt import INSTRUCTION, judge_prompt


class Reply(NamedTuple):
    """With `is_error`, the text says why this one prompt got no reply."""

    text: str
    is_cut_off: bool = False
    is_error: bool = False


class Speaker(Protocol):
    """A model that is loaded, or a server's client. `identity` is what it adds to the judge's description."""

    identity: dict[str, str]

    def replies(self, prompts: Sequence[str]) -> Generator[tuple[int, Reply], None, None]:
        """Each reply with the index of its prompt, in any order."""


@dataclass(frozen=True)
class Judge:
    """A model that says which answers are right, for `add_label`.

    Attributes:
        model: A hub name or a folder. With `base_url`, the server's name for a model.
        base_url: That of an OpenAI-compatible server, such as "http://localhost:8000/v1". Without it nothing is sent.
        key_variable: The environment variable that holds the server's key, which is never stored. Without it,
            OpenAI's own API gets OPENAI_API_KEY, and any other server gets no key.
        instruction: How to grade. The question, the references and the response follow it.
        max_tokens: The longest reply. The default is 32 for a local model, and a server's own.
        temperature: A server's. The default is 0, or its own if its model refuses that. A local model is greedy.
        at_once: The most requests under way, or prompts in a batch.
        retries: Of a request that meets a rate limit, a server's error or a broken connection.
        device: Of a local model. The default is CUDA if there is one.
    """

    model: str
    base_url: str | None = None
    key_variable: str | None = None
    instruction: str = INSTRUCTION
    max_tokens: int | None = None
    temperature: float | None = None
    at_once: int = 4
    retries: int = 8
    device: str | None = None

    def __post_init__(self) -> None:
        if self.base_url is not None and not self.base_url.lower().startswith(("http://", "https://")):
            raise MechuqError("A base URL starts with http:// or https://, as in http://localhost:8000/v1.")
        for name, least in (("max_tokens", 1), ("at_once", 1), ("retries", 0)):
            if (value := getattr(self, name)) is not None and value < least:
                raise MechuqError(f"{name} must be at least {least}, not {value}.")

    @property
    def server(self) -> str | None:
        """The base URL without a password or a query, which may be secret."""
        if self.base_url is None:
            return None
        parts = urlsplit(self.base_url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    def describe(self) -> dict[str, Any]:
        """What tells this judge's labels from another's."""
        is_folder = self.base_url is None and Path(self.model).is_dir()
        name = str(Path(self.model).resolve() if is_folder else self.model)
        return {"model": name, "server": self.server, "instruction": self.instruction}

    def prompt(self, example: Example) -> str:
        return judge_prompt(example, self.instruction)

    def open(self) -> Speaker:
        """Each kind is imported only now, since both take seconds."""
        if self.base_url is None:
            from mechuq.labels.llm_local import LocalModel

            return LocalModel(self)
        from mechuq.labels.llm_server import Server

        return Server(self)
