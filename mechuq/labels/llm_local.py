"""A judge on this machine, through transformers."""

import hashlib
from collections.abc import Generator, Sequence

import torch
import transformers

from mechuq.errors import MechuqError
from mechuq.labels.llm import Judge, Reply
from mechuq.model.hub import Source, blaming, require_vocabulary
from mechuq.placing import chosen_device

MAX_TOKENS = 32


class LocalModel:
    def __init__(self, judge: Judge) -> None:
        self.at_once, self.max_tokens = judge.at_once, judge.max_tokens or MAX_TOKENS
        device = chosen_device(judge.device)
        with blaming(f"The judge {str(judge.model)!r} could not be loaded", Source(str(judge.model))):
            tokenizer = transformers.AutoTokenizer.from_pretrained(judge.model, trust_remote_code=False)
            self.tokenizer = require_vocabulary(tokenizer)
            self.model = transformers.AutoModelForCausalLM.from_pretrained(
                judge.model,
                dtype=torch.float32 if device == "cpu" else "auto",
                device_map=device,
                trust_remote_code=False,
            )
        if not self.tokenizer.chat_template:
            raise MechuqError(f"The judge {str(judge.model)!r} has no chat template: choose a model tuned to chat.")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        stops = self.model.generation_config.eos_token_id
        self.stop_ids = {self.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])} - {None}
        self.window = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        self.identity = {"fingerprint": self._fingerprint()}

    def replies(self, prompts: Sequence[str]) -> Generator[tuple[int, Reply], None, None]:
        fitting = {}
        for index, prompt in enumerate(prompts):
            ids = self._encode(prompt)
            if self.window and len(ids) + self.max_tokens > self.window:
                yield (
                    index,
                    Reply(f"The prompt has {len(ids)} tokens, and the judge reads {self.window}.", is_error=True),
                )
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

    def _fingerprint(self) -> str:
        """Of the first weights of every tensor, whatever their dtype, so that retraining in one folder shows."""
        starts = [weights.detach().flatten()[:64] for weights in self.model.parameters() if not weights.is_meta]
        rounded = torch.cat([start.cpu().bfloat16().float() for start in starts])
        return hashlib.sha256(rounded.numpy().tobytes()).hexdigest()[:16]
