"""`Detector.watch`: verdicts on what a user generates with their own Hugging Face model."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple, Self

import torch
from transformers import StoppingCriteriaList

from mechuq.detector.applying import Applied, Applier
from mechuq.detector.following import Follower
from mechuq.detector.generate_call import GenerateCall
from mechuq.detector.verdict import Verdict
from mechuq.errors import MechuqError
from mechuq.methods.batching import batched
from mechuq.methods.case import Case
from mechuq.model import Answer, Decoding
from mechuq.model.plain import language_model, leaving_random_state

OnToken = Callable[[int, str, float], object]


class _Seen(NamedTuple):
    """One call's rows, which end with `steps` new tokens, and their verdicts or why there are none."""

    sequences: list[list[int]]
    steps: int
    verdicts: list[Verdict] | Exception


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
        self._inner = language_model(model[0])
        if self._inner is None:
            raise MechuqError(
                f"watch takes a causal language model of Hugging Face's, not a {type(model[0]).__name__}."
            )
        self._session = partial(applier.session, model, decoding or applier.decoding.of_a_whole_reply())
        self._verdict, self._risk = (
            lambda case: verdict(applier.applied(case)),
            lambda case: risk(applier.applied(case)),
        )
        self._on_token = on_token
        self._seen: list[_Seen] = []
        self._replaced: list[Any] = []
        self._session()  # refuses another model before anything is generated

    def __enter__(self) -> Self:
        generate = self._inner.generate
        self._replaced.append(vars(self._inner).get("generate"))
        self._inner.generate = wraps(generate)(lambda *given, **options: self._generate(generate, given, options))
        return self

    def __exit__(self, *error: object) -> None:
        del self._inner.generate
        if (own := self._replaced.pop()) is not None:
            self._inner.generate = own

    def verdicts(self, written: Any = None) -> list[Verdict]:
        """A verdict for each row of what `generate` returned, or of its new tokens. By default, the last call's."""
        if not self._seen:
            raise MechuqError("No call of the model's generate has ended inside the with block.")
        rows = None if written is None else torch.as_tensor(getattr(written, "sequences", written)).tolist()
        for seen in reversed(self._seen):
            if rows in (None, seen.sequences, [row[-seen.steps :] for row in seen.sequences]):
                if isinstance(seen.verdicts, Exception):
                    raise seen.verdicts
                return list(seen.verdicts)
        raise MechuqError("These tokens are not what a watched call of generate returned: use score for other answers.")

    def _generate(self, generate: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        call = GenerateCall(self._inner, arguments, options)
        live = _Live(self._risk, self._on_token) if self._on_token else None
        follower = Follower(self._session(), call, live.report_step if live else None)
        criteria = StoppingCriteriaList([*(call.options.get("stopping_criteria") or ()), follower])
        with follower.hooked(self._inner):
            written = generate(**call.options | {"stopping_criteria": criteria})
        sequences = getattr(written, "sequences", written)
        follower.take(sequences)
        try:
            with torch.no_grad(), leaving_random_state():
                cases = batched(follower.session, follower.finished_cases())
                verdicts: list[Verdict] | Exception = [*map(self._verdict, cases)]
        except (MechuqError, torch.OutOfMemoryError) as error:  # the tokens are the user's in any case
            verdicts = error.with_traceback(None)
        self._seen.append(_Seen(sequences.tolist(), follower.steps, verdicts))
        if live and isinstance(verdicts, list):
            live.report_ends(follower, verdicts)
        return written


class _Live:
    """As in `Detector.stream`, a token is reported once the model has read it, with the risk of the answer so far."""

    def __init__(self, risk: Callable[[Case], float], on_token: OnToken) -> None:
        self.risk, self.on_token = risk, on_token
        self.cases: list[Case] = []
        self.shown: dict[int, str] = {}
        self.ended: set[int] = set()

    def report_step(self, follower: Follower) -> None:
        self.cases = self.cases or follower.unanswered_cases()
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
            with leaving_random_state():
                self.cases[row] = self.cases[row].so_far(answer, follower.reading(row, len(answer.ids)))
                risk = self.risk(self.cases[row])
            self._report(row, text, risk)

    def report_ends(self, follower: Follower, verdicts: Sequence[Verdict]) -> None:
        for row, (draft, verdict) in enumerate(zip(follower.drafts, verdicts, strict=True)):
            if row not in self.ended:
                self._report(row, draft.text.decode(draft.ids), verdict.risk)

    def _report(self, row: int, text: str, risk: float) -> None:
        token, self.shown[row] = text[len(self.shown.get(row, "")) :], text
        self.on_token(row, token, risk)
