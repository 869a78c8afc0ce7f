"""`Detector.watch`: verdicts on what a user generates with their own Hugging Face model.

The passes of a call of `generate` become the clean pass of each answer:

1. Hooks keep every block's output at the last position, and the logits.
2. After each token is chosen, a stopping criterion that never stops takes those as one step.
3. An answer that was cut off has a last token that `generate` never read. The engine reads it, after their cache.
"""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any, Self, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import StoppingCriteriaList

from mechuq.detector.applying import Applied, Applier, case_of_ids, without_trailing
from mechuq.detector.verdict import Verdict
from mechuq.engine import Past, Prefill, Reading, Record, Row, forward, memory
from mechuq.engine.cache import adopt, can_adopt
from mechuq.engine.case import Case
from mechuq.engine.reading import likelihoods
from mechuq.engine.session import Session
from mechuq.errors import MechuqError, reason
from mechuq.model import lens as lenses
from mechuq.model.bridging import is_compiled, language_model, leaving_random_state
from mechuq.model.decoding import Answer, Decoding, Draft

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

OnToken = Callable[[int, str, float], object]
# It is given the `generate` to call, and then that call's arguments.
Around = Callable[..., Any]

_lock = threading.Lock()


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


@dataclass
class _Seen:
    """One call. Once it has ended, `names` has what it returned, whole and as new tokens alone."""

    thread: int = field(default_factory=threading.get_ident)
    names: list[list[list[int]]] = field(default_factory=list)
    verdicts: Future[list[Verdict]] = field(default_factory=Future)

    def result(self) -> list[Verdict]:
        if self.thread == threading.get_ident() and not self.verdicts.done():
            raise MechuqError("generate has not ended yet, so there are no verdicts.")
        return list(self.verdicts.result())


class Watch:
    """Inside its `with` block, each call of the model's `generate` is scored as it ends."""

    def __init__(
        self,
        applier: Applier,
        verdict: Callable[[Applied], Verdict],
        risk: Callable[[Applied], float],
        model: tuple[Any, Any],
        on_token: OnToken | None,
        decoding: Decoding | None,
    ) -> None:
        applier.require_streaming("watch")
        if applier.run.edits:
            raise MechuqError("This detector was fitted with edits, which watch cannot put on your model: use score.")
        self._inner = _watchable(model[0])
        self._applier, self._verdict, self._risk, self._on_token = applier, verdict, risk, on_token
        self._session = partial(applier.session, model, decoding or applier.run.decoding.of_a_whole_reply())
        self._seen: list[_Seen] = []
        self._session()  # refuses another model before anything is generated

    def __enter__(self) -> Self:
        _intercept(self._inner, self._generate)
        return self

    def __exit__(self, *error: object) -> None:
        _release(self._inner, self._generate)

    def verdicts(self, written: Any = None) -> list[Verdict]:
        """A verdict for each row of what `generate` returned, or of its new tokens.

        The default is the latest call. If that is under way in another thread, this waits for it.
        """
        if not self._seen:
            raise MechuqError("The model's generate was not called inside the with block.")
        if written is None:
            return self._seen[-1].result()
        rows = torch.as_tensor(getattr(written, "sequences", written)).tolist()
        for seen in reversed(self._seen):
            if rows in seen.names:
                return seen.result()
        raise MechuqError("These tokens are not what a watched call of generate returned: use score for other answers.")

    def all_verdicts(self) -> list[Verdict]:
        """Those of every call, in order, as for the outputs of a `pipeline`."""
        return [verdict for seen in self._seen for verdict in seen.result()]

    def _generate(self, generate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._seen.append(seen := _Seen())
        live = _Live(lambda case: self._risk(self._applier.applied(case)), self._on_token) if self._on_token else None
        try:
            call = GenerateCall(self._inner, arguments, options)
            follower = Follower(self._session(), call, live.report_step if live else None)
            with self._applier.as_fitted(follower.model), follower.hooked(self._inner):
                written = generate(**call.followed_by(follower))
        except BaseException as error:
            seen.verdicts.set_exception(MechuqError(f"generate failed, so there are no verdicts: {error!r}"))
            raise
        self._score(seen, follower, getattr(written, "sequences", written))
        if live and not seen.verdicts.exception():
            live.report_ends(follower, seen.result())
        return written

    def _score(self, seen: _Seen, follower: Follower, sequences: torch.Tensor) -> None:
        try:
            follower.finish(sequences)
            seen.names = [sequences.tolist(), sequences[:, -follower.steps :].tolist()]
            with torch.no_grad(), leaving_random_state():
                found = self._applier.each_applied(follower.session, follower.finished_cases())
                seen.verdicts.set_result([*map(self._verdict, found)])
        except BaseException as error:
            seen.verdicts.set_exception(error)
            if not isinstance(error, Exception):  # whatever else fails here, the tokens are the user's
                raise


def _watchable(model: Any) -> Any:
    if (inner := language_model(model)) is None:
        raise MechuqError(f"watch takes a causal language model of Hugging Face's, not a {type(model).__name__}.")
    if any(map(is_compiled, inner.modules())):
        raise MechuqError("watch cannot follow a compiled forward pass, which skips its hooks: use score afterwards.")
    if inner.training:
        warnings.warn("The model is in training mode, where dropout changes the risks: call eval().", stacklevel=4)
    return inner


class _Live:
    """As in `Detector.stream`, a token is reported once the model has read it, with the risk of the answer so far."""

    def __init__(self, risk: Callable[[Case], float], on_token: OnToken) -> None:
        self.risk, self.on_token = risk, on_token
        self.cases: list[Case] = []
        self.shown: dict[int, str] = {}
        self.ended: set[int] = set()

    def report_step(self, follower: Follower) -> None:
        for row, draft in enumerate(follower.drafts):
            if row in self.ended:
                continue
            if draft.ended and len(draft.ids) < follower.steps:  # so its last token has been read
                self.ended.add(row)
                answer, text = draft.answer(), draft.text.decode(draft.ids)
            elif ids := draft.ids[: follower.steps - 1]:
                text = draft.text.decode(ids).rstrip("\ufffd")  # a character goes to the token that completes it
                answer = Answer(text.strip(), torch.tensor(ids), truncated=True)
            else:
                continue
            self._report(row, text, self._risk_so_far(follower, row, answer))

    def report_ends(self, follower: Follower, verdicts: Sequence[Verdict]) -> None:
        for row, (draft, verdict) in enumerate(zip(follower.drafts, verdicts, strict=True)):
            if row not in self.ended:
                self._report(row, draft.text.decode(draft.ids), cast(float, verdict.risk))

    def _risk_so_far(self, follower: Follower, row: int, answer: Answer) -> float:
        try:
            with leaving_random_state():
                self.cases = self.cases or follower.unanswered_cases()
                self.cases[row] = self.cases[row].so_far(answer, follower.reading(row, len(answer.ids)))
                return self.risk(self.cases[row])
        except Exception as error:  # which must not end the user's generation
            warnings.warn(f"A token's risk is NaN: {reason(error)}", stacklevel=2)
            return float("nan")

    def _report(self, row: int, text: str, risk: float) -> None:
        token, self.shown[row] = text[len(self.shown.get(row, "")) :], text
        self.on_token(row, token, risk)


class _StandIn:
    """Replaces a model's `generate` while any watch is open, whatever the order in which they close.

    A call goes through the watches that its own thread has opened, or else through all of them. So each thread of a
    server sees its own requests, and a watch still sees a `generate` that it starts in a thread for a streamer.
    """

    def __init__(self, inner: Any) -> None:
        update_wrapper(self, inner.generate, updated=())
        self.generate, self.was_own = inner.generate, "generate" in vars(inner)
        self.open: list[tuple[Around, threading.Thread]] = []

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        generate, watches = self.generate, list(self.open)
        for around, _ in [pair for pair in watches if pair[1] is threading.current_thread()] or watches:
            generate = partial(around, generate)
        return generate(*arguments, **options)


def _intercept(inner: Any, around: Around) -> None:
    with _lock:
        if not isinstance(inner.generate, _StandIn):
            inner.generate = _StandIn(inner)
        inner.generate.open.append((around, threading.current_thread()))


def _release(inner: Any, around: Around) -> None:
    with _lock:
        stand_in = inner.generate
        stand_in.open = [pair for pair in stand_in.open if pair[0] != around]
        if not stand_in.open:
            del inner.generate
            if stand_in.was_own:
                inner.generate = stand_in.generate
