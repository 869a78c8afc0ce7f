"""The detector that `check` ships with: a token probe on an NLI model's reading, and on which words the source has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mechuq.data.segmenting import sentence_spans
from mechuq.detector import storage
from mechuq.detector.entailment import Entailer
from mechuq.detector.features import blocks, features
from mechuq.detector.findings import Finding, marks_of_judged
from mechuq.detector.support import Answer, cited, entailments, reading
from mechuq.errors import MechuqError
from mechuq.methods.source import Source
from mechuq.probes.registry import probe_kind
from mechuq.probes.tokens import SharpTokenProbe, Tokens, Values

SHIPPED = Path(__file__).with_name("shipped")
_PROBE = replace(probe_kind("tokens"), build=SharpTokenProbe)


@dataclass(frozen=True, eq=False)
class NliProbe:
    """`contradiction` has the weights and the intercept that tell a span's kind from its mean narrow features."""

    nli_model: str
    fingerprint: str
    probe: SharpTokenProbe
    contradiction: Values
    about: str

    @classmethod
    def load(cls, folder: Path) -> "NliProbe":
        stored = storage.read(folder)["nli_probe"]
        return cls(**stored | {"probe": _PROBE.restore(stored["probe"])})

    def save(self, folder: Path) -> None:
        storage.write(folder, {"nli_probe": self.to_dict()})

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"probe": _PROBE.state_of(self.probe)}

    def findings(self, entailer: Entailer, source: Source, texts: Sequence[str]) -> list[Finding]:
        """For answers to one source, without their markup."""
        answers, found = [Answer.of(source, text) for text in texts], []
        for answer, read in zip(answers, entailments(entailer, answers), strict=True):
            own = features(blocks(source, answer, reading(answer, read))) if read else np.zeros((len(answer.tokens), 1))
            if not np.isfinite(own).all():
                raise MechuqError(f"The model's values are not finite in {entailer.model.dtype}: try a wider dtype.")
            marks = marks_of_judged(self.probe.marks, own, answer.judged, sentence_spans(answer.tokens))
            kinds = self.contradicted(own) if read else None
            found.append(Finding(answer.tokens, answer.judged, "token_probe", marks, cited(answer, read), kinds))
        return found

    def contradicted(self, tokens: Tokens) -> Values:
        """For each token, the log-odds that the source denies it, and does not merely lack it."""
        return tokens[:, 1 : 1 + self.probe.narrow] @ self.contradiction[:-1] + self.contradiction[-1]
