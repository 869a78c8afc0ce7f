"""`Detector.watch`: verdicts on what a user generates with their own Hugging Face model."""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch

from mechuq.detector.applying import Applied, Applier
from mechuq.detector.verdict import Verdict
from mechuq.detector.watching import intercepting
from mechuq.detector.watching.following import Follower
from mechuq.detector.watching.generate_call import GenerateCall
from mechuq.detector.watching.live import Live, OnToken
from mechuq.errors import MechuqError
from mechuq.model.decoding import Decoding
from mechuq.model.plain import is_compiled, language_model, leaving_random_state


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
        if applier.edits:
            raise MechuqError("This detector was fitted with edits, which watch cannot put on your model: use score.")
        self._inner = _watchable(model[0])
        self._applier, self._verdict, self._risk, self._on_token = applier, verdict, risk, on_token
        self._session = partial(applier.session, model, decoding or applier.decoding.of_a_whole_reply())
        self._seen: list[_Seen] = []
        self._session()  # refuses another model before anything is generated

    def __enter__(self) -> Self:
        intercepting.add(self._inner, self._generate)
        return self

    def __exit__(self, *error: object) -> None:
        intercepting.remove(self._inner, self._generate)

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
        live = Live(lambda case: self._risk(self._applier.applied(case)), self._on_token) if self._on_token else None
        try:
            call = GenerateCall(self._inner, arguments, options)
            follower = Follower(self._session(), call, live.report_step if live else None)
            with follower.hooked(self._inner):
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
