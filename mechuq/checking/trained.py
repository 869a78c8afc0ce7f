"""A token probe with the reader that it was fitted on: the one in the package, or a user's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mechuq.detector import Detector, storage
from mechuq.detector.scorer import Scorer
from mechuq.errors import MechuqError

SHIPPED = Path(__file__).with_name("shipped")


@dataclass(frozen=True)
class Trained:
    """`reader` is a model's description, as in a run's manifest, and `about` a sentence on the training."""

    reader: dict[str, Any]
    layers: list[int]
    scorer: Scorer
    about: str
    is_shipped: bool = False

    @classmethod
    def of(cls, detector: Detector | str | Path | None) -> "Trained":
        if detector is None:
            stored = storage.read(SHIPPED)
            return cls(stored["reader"], stored["layers"], Scorer.from_dict(stored["scorer"]), stored["about"], True)
        detector = detector if isinstance(detector, Detector) else Detector.load(detector)
        if not detector.scorer.marks_tokens or detector.recipe.method["kind"] != "token_probe":
            raise MechuqError(f"check takes a detector of token_probe, not of {detector.method}: use score for that.")
        return cls(detector.recipe.model, detector.recipe.method["prepared"], detector.scorer, detector.summary())

    def save(self, folder: Path) -> None:
        content = {"reader": self.reader, "layers": self.layers, "about": self.about}
        storage.write(folder, content | {"scorer": self.scorer.to_dict()})
