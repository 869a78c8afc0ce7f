"""A watch's reports while the tokens come."""

import warnings
from collections.abc import Callable, Sequence

import torch

from mechuq.detector.verdict import Verdict
from mechuq.detector.watching.following import Follower
from mechuq.engine.case import Case
from mechuq.methods.results import reason
from mechuq.model.decoding import Answer
from mechuq.model.plain import leaving_random_state

OnToken = Callable[[int, str, float], object]


class Live:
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
                self._report(row, draft.text.decode(draft.ids), verdict.risk)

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
