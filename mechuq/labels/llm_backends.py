"""Getting a judge's replies, from a local transformers model or an OpenAI-compatible server.

Each backend imports its library only when it is made, since both take seconds. Its `replies` yields each reply with
its prompt's index, in any order, and its `identity` joins the judge's stored description.
"""

import hashlib
import os
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mechuq.errors import MechuqError
from mechuq.model.fingerprint import hash_all
from mechuq.model.hub import Source, blaming, load_tokenizer

MAX_TOKENS = 32  # of a local model's reply
REFUSALS_IN_A_ROW = 10


class Reply(NamedTuple):
    """With `is_error`, the text says why this one prompt got no reply."""

    text: str
    is_cut_off: bool = False
    is_error: bool = False


class LocalModel:
    """A chat model on this machine, which replies greedily in batches."""

    def __init__(self, name: str, max_tokens: int | None, at_once: int, device: str | None) -> None:
        import torch
        import transformers

        from mechuq.model.device import chosen_device

        self.at_once, self.max_tokens = at_once, max_tokens or MAX_TOKENS
        device = chosen_device(device)
        with blaming(f"The judge {name!r} could not be loaded", Source(name)):
            self.tokenizer = load_tokenizer(Source(name), trust_remote_code=False)
            self.model = transformers.AutoModelForCausalLM.from_pretrained(
                name,
                dtype=torch.float32 if device == "cpu" else "auto",
                device_map=device,
                trust_remote_code=False,
            )
        if not self.tokenizer.chat_template:
            raise MechuqError(f"The judge {name!r} has no chat template: choose a model tuned to chat.")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        stops = self.model.generation_config.eos_token_id
        self.stop_ids = {self.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])} - {None}
        self.window = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        held = {key: weights.detach() for key, weights in self.model.named_parameters() if not weights.is_meta}
        # Older runs know a judge only by the hash of each tensor's first weights.
        starts = torch.cat([weights.flatten()[:64].cpu().bfloat16().float() for weights in held.values()])
        sampled = hashlib.sha256(starts.numpy().tobytes()).hexdigest()[:16]
        self.identity = {"fingerprint": sampled, "weights": hash_all(held.items())}

    def replies(self, prompts: Sequence[str]) -> Generator[tuple[int, Reply], None, None]:
        fitting = {}
        for index, prompt in enumerate(prompts):
            ids = self._encode(prompt)
            if self.window and len(ids) + self.max_tokens > self.window:
                reason = f"The prompt has {len(ids)} tokens, and the judge reads {self.window}."
                yield index, Reply(reason, is_error=True)
            else:
                fitting[index] = ids
        order = sorted(fitting, key=lambda index: len(fitting[index]))  # for little padding
        for start in range(0, len(order), self.at_once):
            batch = order[start : start + self.at_once]
            yield from zip(batch, self._generate([fitting[index] for index in batch]), strict=True)

    def _encode(self, prompt: str) -> list[int]:
        """A special token in an answer is broken by a space, so that it cannot end the user's turn."""
        for token in (str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special):
            prompt = prompt.replace(token, f"{token[0]} {token[1:]}")
        chat = [{"role": "user", "content": prompt}]
        text = self.tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _generate(self, prompts: list[list[int]]) -> list[Reply]:
        inputs = self.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt", verbose=False)
        written = self.model.generate(
            **inputs.to(self.model.device),
            max_new_tokens=self.max_tokens,
            do_sample=False,
            eos_token_id=sorted(self.stop_ids),
            pad_token_id=self.tokenizer.pad_token_id,
        )
        replies = written[:, inputs["input_ids"].shape[1] :].tolist()
        return [
            Reply(self.tokenizer.decode(ids, skip_special_tokens=True), self.stop_ids.isdisjoint(ids))
            for ids in replies
        ]


class Server:
    """A model behind an OpenAI-compatible server. The official client waits and retries after a 429."""

    def __init__(
        self,
        model: str,
        base_url: str,
        key_variable: str | None,
        max_tokens: int | None,
        temperature: float | None,
        at_once: int,
        retries: int,
    ) -> None:
        self.model, self.url, self.at_once = model, public_url(base_url), at_once
        is_openai = _is_openai(base_url)
        self.key_variable = key_variable or ("OPENAI_API_KEY" if is_openai else None)
        self.key = os.environ.get(self.key_variable, "").strip() if self.key_variable else ""
        self.settings: dict[str, Any] = {"temperature": temperature or 0.0}
        self.has_own_temperature = temperature is not None
        if max_tokens is not None:  # some other servers ignore the newer name
            self.settings["max_completion_tokens" if is_openai else "max_tokens"] = max_tokens
        self.identity: dict[str, Any] = {}
        self.refusals = 0
        # The client insists on a key, which a local server ignores.
        self.client = _client_class(is_openai)(base_url=base_url, api_key=self.key or "none", max_retries=retries)

    def replies(self, prompts: Sequence[str]) -> Generator[tuple[int, Reply], None, None]:
        """After a failure nothing more is sent, and the replies under way, which are paid for, still come."""
        waiting, failure = iter(enumerate(prompts)), None
        sent: dict[Future[Reply], int] = {}
        pool = ThreadPoolExecutor(self.at_once)
        try:
            while True:
                for index, prompt in () if failure else islice(waiting, self.at_once - len(sent)):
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
        import openai

        try:
            completion = self._complete(prompt)
        except (openai.OpenAIError, ValueError) as error:  # the latter for a body that is not JSON
            return self._refused(error)
        self.refusals = 0
        if not hasattr(completion, "choices"):
            raise MechuqError(f"{self.url} does not reply as a chat server does: does its URL end in /v1?")
        if not completion.choices or completion.choices[0].message is None:
            return Reply("")
        choice = completion.choices[0]
        return Reply(str(choice.message.content or ""), choice.finish_reason == "length")

    def _complete(self, prompt: str) -> Any:
        """A reasoning model, under whatever name, refuses `max_tokens` and a temperature of 0, and says so."""
        import openai

        settings = dict(self.settings)
        while True:
            try:
                messages: Any = [{"role": "user", "content": prompt}]
                return self.client.chat.completions.create(model=self.model, messages=messages, **settings)
            except openai.BadRequestError as error:
                if "max_tokens" in settings and "max_completion_tokens" in str(error):
                    settings["max_completion_tokens"] = settings.pop("max_tokens")
                elif "temperature" in settings and not self.has_own_temperature and error.param == "temperature":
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
        raise MechuqError(f"The judge at {self.url} failed: {said}. {advice}.") from None


def public_url(base_url: str) -> str:
    """A URL without its password and query, which may be secret."""
    parts = urlsplit(base_url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def _is_openai(base_url: str) -> bool:
    """Whether a URL is OpenAI's API or one of its regions, such as eu.api.openai.com, and is encrypted."""
    parts = urlsplit(base_url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")


def _client_class(is_openai: bool) -> Any:
    import openai

    class ThirdPartyClient(openai.OpenAI):
        """Sends only its key, and none of the organisation, project and headers that the environment names."""

        @property
        def default_headers(self) -> dict[str, Any]:
            json = "application/json"
            return {"Accept": json, "Content-Type": json, "User-Agent": self.user_agent, **self.auth_headers}

    return openai.OpenAI if is_openai else ThirdPartyClient
