"""A judge behind an OpenAI-compatible server. The official client waits and retries after a 429."""

import os
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any

import openai

from mechuq.errors import MechuqError
from mechuq.labels.llm import Judge, Reply

REFUSALS_IN_A_ROW = 10


class Server:
    def __init__(self, judge: Judge) -> None:
        self.judge, self.key = judge, os.environ.get(judge.key_variable, "").strip()
        self.identity: dict[str, str] = {}
        self.refusals = 0
        # The client insists on a key, which a local server ignores.
        self.client = openai.OpenAI(base_url=judge.base_url, api_key=self.key or "none", max_retries=judge.retries)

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
        limit: dict[str, Any] = {} if self.judge.max_tokens is None else {"max_tokens": self.judge.max_tokens}
        try:
            completion = self.client.chat.completions.create(
                model=self.judge.model,
                messages=[{"role": "user", "content": prompt}],
                temperature=self.judge.temperature,
                **limit,
            )
        except (openai.OpenAIError, ValueError) as error:  # the latter for a body that is not JSON
            return self._refused(error)
        self.refusals = 0
        if not hasattr(completion, "choices"):
            raise MechuqError(f"{self.judge.server} does not reply as a chat server does: does its URL end in /v1?")
        if not completion.choices or completion.choices[0].message is None:
            return Reply("")
        choice = completion.choices[0]
        return Reply(str(choice.message.content or ""), choice.finish_reason == "length")

    def _refused(self, error: Exception) -> Reply:
        """One prompt may be too long or be filtered. Any other failure would meet the rest too."""
        said, status = " ".join(str(error).split()), getattr(error, "status_code", None)
        said = (said.replace(self.key, "<key>") if self.key else said)[:300].rstrip(".")
        self.refusals += 1
        if status in (400, 413, 422) and self.refusals < REFUSALS_IN_A_ROW:
            return Reply(said, is_error=True)
        advice = f"Set {self.judge.key_variable} to its key" if status == 401 else "The labels so far are saved"
        raise MechuqError(f"The judge at {self.judge.server} failed: {said}. {advice}.") from None
