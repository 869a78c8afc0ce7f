"""A judge behind an OpenAI-compatible server. The official client waits and retries after a 429."""

import os
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import openai

from mechuq.errors import MechuqError
from mechuq.labels.llm import Judge, Reply

REFUSALS_IN_A_ROW = 10


class _ThirdPartyClient(openai.OpenAI):
    """Sends only its key. The official client adds an organisation, a project and headers from the environment."""

    @property
    def default_headers(self) -> dict[str, Any]:
        json = "application/json"
        return {"Accept": json, "Content-Type": json, "User-Agent": self.user_agent, **self.auth_headers}


def _is_openai(base_url: str) -> bool:
    """Whether a URL is OpenAI's API or one of its regions, such as eu.api.openai.com, and is encrypted."""
    parts = urlsplit(base_url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")


class Server:
    def __init__(self, judge: Judge) -> None:
        is_openai = _is_openai(str(judge.base_url))
        self.judge, self.key_variable = judge, judge.key_variable or ("OPENAI_API_KEY" if is_openai else None)
        self.key = os.environ.get(self.key_variable, "").strip() if self.key_variable else ""
        self.settings: dict[str, Any] = {"temperature": judge.temperature or 0.0}
        if judge.max_tokens is not None:  # some other servers ignore the newer name
            self.settings["max_completion_tokens" if is_openai else "max_tokens"] = judge.max_tokens
        self.identity: dict[str, str] = {}
        self.refusals = 0
        # The client insists on a key, which a local server ignores.
        client = openai.OpenAI if is_openai else _ThirdPartyClient
        self.client = client(base_url=judge.base_url, api_key=self.key or "none", max_retries=judge.retries)

    def replies(self, prompts: Sequence[str]) -> Generator[tuple[int, Reply], None, None]:
        """After a failure nothing more is sent, and the replies under way, which are paid for, still come."""
        waiting, failure = iter(enumerate(prompts)), None
        sent: dict[Future[Reply], int] = {}
        pool = ThreadPoolExecutor(self.judge.at_once)
        try:
            while True:
                for index, prompt in () if failure else islice(waiting, self.judge.at_once - len(sent)):
                    sent[pool.submit(self._reply, prompt)] = index
                if not sent:
                    break
                for future in wait(sent, return_when=FIRST_COMPLETED).done:
                    index, failure = sent.pop(future), failure or future.exception()
                    if not future.exception():
                        yield index, future.result()
        finally:
            pool.shutdown(wait=False)
            self.client.close()
        if failure:
            raise failure

    def _reply(self, prompt: str) -> Reply:
        try:
            completion = self._complete(prompt)
        except (openai.OpenAIError, ValueError) as error:  # the latter for a body that is not JSON
            return self._refused(error)
        self.refusals = 0
        if not hasattr(completion, "choices"):
            raise MechuqError(f"{self.judge.server} does not reply as a chat server does: does its URL end in /v1?")
        if not completion.choices or completion.choices[0].message is None:
            return Reply("")
        choice = completion.choices[0]
        return Reply(str(choice.message.content or ""), choice.finish_reason == "length")

    def _complete(self, prompt: str) -> Any:
        """A reasoning model, under whatever name, refuses `max_tokens` and a temperature of 0, and says so."""
        settings = dict(self.settings)
        while True:
            try:
                messages: Any = [{"role": "user", "content": prompt}]
                return self.client.chat.completions.create(model=self.judge.model, messages=messages, **settings)
            except openai.BadRequestError as error:
                if "max_tokens" in settings and "max_completion_tokens" in str(error):
                    settings["max_completion_tokens"] = settings.pop("max_tokens")
                elif "temperature" in settings and self.judge.temperature is None and error.param == "temperature":
                    del settings["temperature"]
                else:
                    raise
                self.settings = dict(settings)

    def _refused(self, error: Exception) -> Reply:
        """One prompt may be too long or be filtered. Any other failure would meet the rest too."""
        said, status = " ".join(str(error).split()), getattr(error, "status_code", None)
        said = (said.replace(self.key, "<key>") if self.key else said)[:300].rstrip(".")
        self.refusals += 1
        if status in (400, 413, 422) and self.refusals < REFUSALS_IN_A_ROW:
            return Reply(said, is_error=True)
        advice = "The labels so far are saved"
        if status == 401:
            advice = f"Set {self.key_variable or 'a variable, named by --key-variable,'} to its key"
        raise MechuqError(f"The judge at {self.judge.server} failed: {said}. {advice}.") from None
