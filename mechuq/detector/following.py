"""Following one call of Hugging Face's `generate`, whose passes become the clean pass of each answer.

1. Hooks keep every block's output at the last position, and the logits.
2. After each token is chosen, a stopping criterion that never stops takes those as one step.
3. An answer that was cut off has a last token that `generate` never read. The engine reads it, after their cache.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import StoppingCriteriaList

from mechuq.detector.inputs import case_of_ids, without_trailing
from mechuq.engine import Past, Prefill, Reading, Record, Row, forward, memory
from mechuq.engine.case import Case
from mechuq.engine.hf_cache import adopt, can_adopt
from mechuq.engine.reading import likelihoods
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.model import lens as lenses
from mechuq.model.decoding import Answer, Draft

# Each of these makes passes that are not one step of the rows that come back. Its value when it is off follows.
_UNFOLLOWED: dict[str, tuple[str, Any]] = {
    "num_beams": ("beam search", 1),
    "constraints": ("constrained beam search", None),
    "force_words_ids": ("constrained beam search", None),
    "penalty_alpha": ("contrastive search", 0),
    "assistant_model": ("assisted decoding", None),
    "assistant_early_exit": ("assisted decoding", None),
    "prompt_lookup_num_tokens": ("prompt lookup decoding", None),
    "use_mtp": ("multi-token prediction", False),
    "dola_layers": ("DoLa decoding", None),
    "guidance_scale": ("classifier-free guidance", 1),
    "token_healing": ("token healing", False),
    "custom_generate": ("a custom decoding loop", None),
    "inputs_embeds": ("a prompt of embeddings", None),
    "pixel_values": ("a prompt with images", None),
    "adapter_names": ("an adapter for each row", None),
}
Sequences = Int[Tensor, "row column"]


class GenerateCall:
    """The arguments of one call of `generate`, by name in `options`. It refuses those that a watch cannot follow."""

    def __init__(self, inner: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
        _, *names = inspect.signature(type(inner).generate).parameters
        self.options = dict(zip(names, arguments, strict=False)) | dict(options)
        self._configs = [self.options.get("generation_config"), inner.generation_config]
        for name, (what, off) in _UNFOLLOWED.items():
            if (value := self.setting(name)) is not None and (off is None or value != off):
                raise MechuqError(f"watch cannot follow {what} ({name}): generate without it, or use score afterwards.")
        if self.setting("cache_implementation") == "paged":
            raise MechuqError("watch cannot follow continuous batching (a paged cache): use score afterwards.")
        self.is_real = self._real_tokens()
        if not self.is_real[:, -1].all():
            raise MechuqError('watch cannot follow right padding: set tokenizer.padding_side to "left".')

    def setting(self, name: str) -> Any:
        """The argument, or else the value in the given configuration, or else the model's."""
        if name in self.options:
            return self.options[name]
        return next((value for config in self._configs if (value := getattr(config, name, None)) is not None), None)

    def followed_by(self, follower: Any) -> dict[str, Any]:
        """The arguments, with one more stopping criterion."""
        criteria = StoppingCriteriaList([*(self.options.get("stopping_criteria") or ()), follower])
        # With a static cache, `generate` may compile its steps, which then skip hooks.
        may_compile = self.setting("cache_implementation") or self.options.get("past_key_values") is not None
        return self.options | {"stopping_criteria": criteria} | ({"disable_compile": True} if may_compile else {})

    @property
    def stop_ids(self) -> set[int]:
        return self._ids("eos_token_id")

    @property
    def padding(self) -> set[int]:
        """What follows a row that a stop string or criterion has ended, with no stop token between."""
        return (
            self._ids("pad_token_id")
            if self.setting("stop_strings") or self.options.get("stopping_criteria")
            else set()
        )

    def ended_early(self, steps: int) -> bool:
        """Whether the last rows ended before the limit on their length, and so were not cut off."""
        return steps < (self.setting("max_new_tokens") or (self.setting("max_length") or 0) - self.is_real.shape[1])

    def _ids(self, name: str) -> set[int]:
        value = self.setting(name)
        return set() if value is None else set(np.ravel(value.tolist() if hasattr(value, "tolist") else value).tolist())

    def _real_tokens(self) -> Bool[np.ndarray, "row column"]:
        """Which tokens of the prompts are not padding. Without a mask, `generate` guesses as this does."""
        prompts = next(
            (self.options[key] for key in ("inputs", "input_ids") if self.options.get(key) is not None), None
        )
        if prompts is None:
            raise MechuqError("watch needs a prompt: give generate its input_ids.")
        if (mask := self.options.get("attention_mask")) is None:
            is_real = ~np.isin(prompts.cpu().numpy(), [*self._ids("pad_token_id") - self._ids("eos_token_id")])
        elif mask.shape != prompts.shape:
            raise MechuqError("watch needs all of each prompt in input_ids, even the part that is already cached.")
        else:
            is_real = mask.cpu().numpy() != 0
        return is_real.repeat(self.setting("num_return_sequences") or 1, axis=0)


class Follower:
    """`after_step` is called whenever each row has one more token."""

    def __init__(self, session: Session, call: GenerateCall, after_step: Callable[["Follower"], None] | None) -> None:
        self.session, self.model, self.is_real, self.after_step = session, session.model, call.is_real, after_step
        self._call, self.drafts = call, self._new_drafts(call)
        self._thread = threading.get_ident()  # another may generate with the same model meanwhile
        self._latest: dict[int, Float[Tensor, "row d_model"]] = {}
        self._states: list[Float[Tensor, "row layer d_model"]] = []
        self._likelihoods: list[Float[Tensor, "2 row"]] = []
        self._output: Any = None
        self._sequences: Sequences = torch.zeros(0, 0, dtype=torch.long)

    @contextmanager
    def hooked(self, inner: Any) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, block in enumerate(inner.get_submodule(lenses.path_of_blocks(self.model.lens))):
                hooks.enter_context(block.register_forward_hook(lenses.Observer(self._keep_state, layer)))
            hooks.enter_context(inner.register_forward_hook(lenses.Observer(self._keep_output)))
            yield

    def __call__(self, sequences: Sequences, scores: object, **others: Any) -> Bool[Tensor, " row"]:
        device, self._sequences = self.model.device, sequences
        self._states.append(
            torch.stack([self._latest.pop(layer).to(device) for layer in range(self.model.n_layers)], dim=1)
        )
        self._likelihoods.append(likelihoods(self._output.logits[:, -1].float(), sequences[:, -1]))
        if self.after_step:
            for draft, token in zip(self.drafts, sequences[:, -1].tolist(), strict=True):
                draft.extend([token])
            self.after_step(self)
        return torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)

    @property
    def steps(self) -> int:
        return self._sequences.shape[1] - self.is_real.shape[1]

    def finish(self, sequences: Sequences) -> None:
        """Take what `generate` returned. On some devices that lacks a last step, which it has undone."""
        self._sequences, self.drafts = sequences, self._new_drafts(self._call)
        del self._states[self.steps :], self._likelihoods[self.steps :]
        for draft, row in zip(self.drafts, sequences[:, -self.steps :].tolist(), strict=True):
            draft.extend(tokens := without_trailing(row, self._call.padding))
            draft.ended |= len(tokens) < self.steps or self._call.ended_early(self.steps)

    def reading(self, row: int, count: int, last_state: Float[Tensor, "1 layer d_model"] | None = None) -> Reading:
        """Of a row's first tokens."""
        states = torch.stack([step[row] for step in self._states[: count + 1]])
        log_probs, entropy = torch.stack([step[:, row] for step in self._likelihoods[: count + 1]], 1)[:, :count].cpu()
        return Reading(log_probs, entropy, states if last_state is None else torch.cat([states, last_state]))

    def unanswered_cases(self) -> list[Case]:
        rows = range(len(self.drafts))
        return self._cases(rows, self._pasts(rows))

    def finished_cases(self) -> Iterator[Case]:
        """In the rows' order, and no more at a time than memory holds a copy of the cache for."""
        size = self._sequences.shape[1] * memory.cache_bytes(self.model)
        for rows in memory.in_groups(range(len(self.drafts)), lambda row: size, memory.budget(self.model)):
            pasts, answers = self._pasts(rows), {row: self.drafts[row].answer() for row in rows}
            last_states = self._read_last_tokens(answers, pasts)
            for (row, answer), case in zip(answers.items(), self._cases(rows, pasts), strict=True):
                case.ledger.enter("answer", answer)
                if len(answer.ids) < self.steps or row in last_states:  # or else the case reads it all again
                    case.ledger.enter("clean", self.reading(row, len(answer.ids), last_states.get(row)))
                yield case

    def _new_drafts(self, call: GenerateCall) -> list[Draft]:
        """Padding that is an ordinary token, as "!" often is, may also be part of an answer."""
        stop_ids = self.model.stop_ids | call.stop_ids | (call.padding & {*self.model.tokenizer.all_special_ids})
        return [Draft(self.model.text, stop_ids, self.session.decoding) for _ in call.is_real]

    def _cases(self, rows: Sequence[int], pasts: dict[int, Past]) -> list[Case]:
        prompts, cases = self._sequences[:, : self.is_real.shape[1]].cpu(), []
        for row in rows:
            ids = prompts[row, self.is_real[row]]
            cases.append(case := case_of_ids(self.session, ids))
            if row in pasts:
                start = Prefill(ids, self._states[0][row, None], pasts[row].first(len(ids)))
                case.ledger.enter("prefill", start)
        return cases

    def _pasts(self, rows: Sequence[int]) -> dict[int, Past]:
        """Of all the tokens that `generate` has read, if its cache still has them."""
        width, read = self.is_real.shape[1], self._sequences.shape[1] - 1
        if not can_adopt(self.model, theirs := self._output.get("past_key_values"), read):
            return {}
        columns = {row: np.concatenate([np.flatnonzero(self.is_real[row]), np.arange(width, read)]) for row in rows}
        return dict(zip(rows, adopt(self.model, theirs, columns), strict=True))

    def _read_last_tokens(self, answers: dict[int, Answer], pasts: dict[int, Past]) -> dict[int, Tensor]:
        cut = {
            row: Row(answers[row].ids[-1:], past, prompt_length=int(self.is_real[row].sum()))
            for row, past in pasts.items()
            if len(answers[row].ids) == self.steps
        }
        outputs = forward(self.model, [*cut.values()], Record(range(self.model.n_layers)))
        return {row: output.states for row, output in zip(cut, outputs, strict=True)}

    def _keep_state(self, layer: int, block: object, inputs: object, output: Any) -> None:
        if threading.get_ident() == self._thread:
            self._latest[layer] = (output[0] if isinstance(output, tuple) else output)[:, -1].clone()

    def _keep_output(self, inner: object, inputs: object, output: Any) -> None:
        if threading.get_ident() == self._thread:
            self._output = output
