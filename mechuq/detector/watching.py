"""`Detector.watch`: verdicts on what a user generates with their own Hugging Face model."""

import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any, Self, cast

import torch

from mechuq.detector.applying import Applied, Applier
from mechuq.detector.following import Follower, GenerateCall
from mechuq.detector.verdict import Verdict
from mechuq.engine.case import Case
from mechuq.errors import MechuqError, reason
from mechuq.model.bridging import is_compiled, language_model, leaving_random_state
from mechuq.model.decoding import Answer, Decoding

OnToken = Callable[[int, str, float], object]
# It is given the `generate` to call, and then that call's arguments.
Around = Callable[..., Any]

_lock = threading.Lock()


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
