"""A method, fitted once on a run, that scores new answers."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from mechuq.data.segmenting import sentence_spans
from mechuq.detector import storage
from mechuq.detector.abstention import Abstention, choose_threshold, one_of_each_group, reserved_rows
from mechuq.detector.recipe import Recipe
from mechuq.detector.score_files import SCORE_COLUMNS, Journal
from mechuq.detector.scorer import BEST, Lengths, RightProfile, Scorer, best_method, clearly_better
from mechuq.detector.verdict import Verdict, marked
from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import label_name
from mechuq.evaluation.heldout import held_out, labels, usable
from mechuq.methods.fused import describe_parts
from mechuq.runs import Run, open_run
from mechuq.storing import Row, digest

if TYPE_CHECKING:
    from mechuq.detector.applying import Applied, Applier
    from mechuq.detector.watching import OnToken, Watch
    from mechuq.engine.model import Model
    from mechuq.hooks import Edit
    from mechuq.model.chats import Message
    from mechuq.model.decoding import Decoding
    from mechuq.model.lens import Lens


class Step(NamedTuple):
    """A token's text, and the risk of the answer up to it."""

    token: str
    risk: float


@dataclass(repr=False, eq=False)
class Detector:
    """Made by `Detector.fit` or `Detector.load`.

    Attributes:
        recipe: The model, prompt, decoding and method settings of the run, which scoring repeats.
        metrics: Out of fold on the training answers: `n`, `n_wrong`, and `auroc`, `ece` and `prr` with intervals.
        abstention: The threshold and its promise, if there was a `max_error`.
    """

    recipe: Recipe
    scorer: Scorer
    metrics: dict[str, Any]
    lengths: Lengths
    profile: RightProfile | None = None
    abstention: Abstention | None = None

    @classmethod
    def fit(
        cls,
        run: Run | str | Path,
        method: str = BEST,
        *,
        max_error: float | None = None,
        confidence: float = 0.9,
        hold_out: float = 0.5,
        compare: bool = True,
    ) -> "Detector":
        """Learn from the labelled answers of a run.

        Args:
            run: From `open_run` or `add_label`, or its folder.
            method: `best`, for the one with the highest AUROC out of fold; one that the run holds; or `fused`.
            max_error: The share of wrong answers to tolerate among those kept. With it, verdicts say what to keep.
            confidence: The chance that the promise about `max_error` holds.
            hold_out: With `max_error`, the share of the groups that choose the threshold, and do not train.
            compare: Warn if another of the run is clearly better than a named method. That trains their probes too.
        """
        run = run if isinstance(run, Run) else open_run(run)
        run = run.with_fused() if method == "fused" and method not in run.methods else run
        for name, share in {"max_error": max_error, "confidence": confidence, "hold_out": hold_out}.items():
            if share is not None and not 0 < share < 1:
                raise MechuqError(f"{name} must lie between 0 and 1, as in 0.1, not {share}.")
        reserved = reserved_rows(run, hold_out if max_error else 0)
        training = run.labelled_only(~reserved) if max_error else run
        chooses = method == BEST and method not in run.methods
        if not (labels(run).labelled if chooses else usable(run, method)).any():
            stored = " or ".join(run.stored_labels())
            advice = f"choose the label {stored}" if stored else "add some with `mechuq label`"
            raise MechuqError(
                f"{run.path} has no labelled answer{'' if chooses else f' that {method} scored'}: {advice}."
            )
        method, by_fold = best_method(training) if chooses else (method, {})
        scorer, metrics = Scorer.fit(training, method, by_fold)
        if not metrics["auroc_low"] > 0.5:
            warnings.warn(f"{method} is not clearly better than chance on these answers.", stacklevel=2)
        if compare and not chooses and (beaten := clearly_better(training, method)):
            warnings.warn(beaten, stacklevel=2)
        about: dict[str, Any] = {"dataset": run.dataset, "label": label_name(run)}
        typical = Lengths.of(training, method), RightProfile.of(training, method)
        detector = cls(Recipe.of(run, method), scorer, about | metrics, *typical)
        if max_error:
            seen = scorer.calibrate(held_out(training, method).score[usable(training, method)])
            rows = one_of_each_group(run, reserved & usable(run, method))
            inputs = detector._stored_inputs(run, method)
            risk = scorer.risk([inputs[row] for row in rows])
            detector.abstention = choose_threshold(seen, risk, labels(run).wrong[rows], max_error, confidence)
        return detector

    @property
    def method(self) -> str:
        return self.recipe.name

    @property
    def decoding(self) -> "Decoding":
        """That of the run."""
        return self._applier.run.decoding

    def score(
        self,
        model: "Model | Lens",
        question: Any,
        context: Any = None,
        answer: Any = None,
        *,
        decoding: "Decoding | None" = None,
    ) -> Any:
        """Judge the model's own answer, or a given one. One question gives a `Verdict`, and a batch a list of them.

        Args:
            model: From `mechuq.load`, of TransformerLens, or of Hugging Face, as in `(model, tokenizer)`.
            question: A text, a chat, or the token ids of a whole prompt. A batch is a list of those, a tensor with a
                row for each, or what a tokenizer returns.
            context: A passage, or a list with one for each question.
            answer: A text or token ids, or a list with one for each question. Ids end at the first stop token.
            decoding: Replaces the run's.
        """
        found = self._applier.apply(model, question, context, answer, decoding)
        return [*map(self._verdict, found)] if isinstance(found, list) else self._verdict(found)

    def watch(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        on_token: "OnToken | None" = None,
        decoding: "Decoding | None" = None,
    ) -> "Watch":
        """For a `with` block, in which what your own Hugging Face model generates is scored from its own passes.

        Args:
            model: A causal language model, with PEFT or quantised too. It is left as it was.
            tokenizer: The default is the one that was saved with the model.
            on_token: Called with the row, the text and the risk so far of each token, while they come.
            decoding: Where an answer ends. By default it is all that was generated, up to a stop token.
        """
        from mechuq.detector.watching import Watch

        return Watch(self._applier, self._verdict, self._risk, (model, tokenizer), on_token, decoding)

    def prompt(self, tokenizer: Any, question: "str | Sequence[Message]", context: str | None = None) -> list[int]:
        """The token ids of a question as it was put in training, with the run's instruction and shots."""
        return self._applier.prompt_ids(tokenizer, question, context)

    def stream(
        self,
        model: "Model | Lens",
        question: Any,
        context: str | None = None,
        *,
        decoding: "Decoding | None" = None,
    ) -> Iterator[Step]:
        """Each token as it is written. The last risk is that of `score`. An empty answer has one empty token."""
        steps = self._applier.stream(model, question, context, decoding)
        return (Step(token, self._risk(applied)) for token, applied in steps)

    def score_file(
        self,
        model: Any,
        examples: Any,
        work: str | Path | Journal | None = None,
        *,
        decoding: "Decoding | None" = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> pd.DataFrame:
        """A row per example. `examples` is anything that `read_examples` reads. With a `work` file, it resumes."""
        fill = partial(Journal.at(work).fill, self._digest, progress=progress)
        return self._table(self._applier.score_file(model, examples, decoding, batch_size, self._record, fill))

    def score_run(self, run: Run | str | Path) -> pd.DataFrame:
        """As `score_file`, from the features that a run has stored. No model is needed."""
        run, method = self.recipe.find_in(run if isinstance(run, Run) else open_run(run))
        inputs, examples = self._stored_inputs(run, method), {example.id: example for example in run.examples()}
        risks = iter(self.scorer.risk([value for value in inputs if value is not None]).tolist())
        records = run.answers[["id", "question", "answer"]].to_dict("records")
        errors = run.answers["error"].combine_first(run.results(method)["error"])
        for record, row, value, error in zip(records, run.answers.itertuples(), inputs, errors, strict=True):
            record["error"] = error
            if value is not None:
                doubts = self.lengths.warnings(examples[row.id], len(row.tokens), bool(row.truncated), row.shortened)
                record |= self._scored(next(risks), value if row.answer else None, doubts)
        return self._table(records)

    def steering(self, strength: float) -> "Edit":
        """An edit that moves every state but the first along a linear probe's direction, in the probe's layer.

        `strength` is the change in the probe's log-odds of a wrong answer, so a negative one steers toward right ones.
        """
        import torch

        from mechuq.hooks import Edit

        method, probe = self.recipe.method, self.scorer.probe
        if method["kind"] not in ("linear_probe", "question_only") or self.scorer.probe_name != "linear":
            raise MechuqError(f"{self.method} has no direction among the states: fit linear_probe or question_only.")
        # A step in z-scores, so that dimensions that hardly vary are hardly moved.
        step = torch.tensor(probe.scale_ * probe.coef_ / (probe.coef_ @ probe.coef_), dtype=torch.float32)
        return Edit.steer("resid_post", method["prepared"][probe.layer_], step, strength, positions=slice(1, None))

    def save(self, folder: str | Path) -> None:
        storage.write(Path(folder).expanduser(), self._content())

    @classmethod
    def load(cls, folder: str | Path) -> "Detector":
        stored = storage.read(Path(folder).expanduser())
        try:
            return cls(
                Recipe.from_json(stored["recipe"]),
                Scorer.from_dict(stored["scorer"]),
                {key: np.nan if value is None else value for key, value in stored["metrics"].items()},
                Lengths(**stored["lengths"]),
                stored["profile"] and RightProfile(**stored["profile"]),
                stored["abstention"] and Abstention(**stored["abstention"]),
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise MechuqError(f"{Path(folder) / storage.DESCRIPTION} is damaged ({error}).") from error

    def __repr__(self) -> str:
        return f"<Detector {self.method} for {self.recipe.model['name']}: AUROC {self.metrics['auroc']:.2f}>"

    def summary(self) -> str:
        facts = (
            "on {n} answers to {dataset}, {n_wrong} of them wrong. "
            "Out of fold, AUROC is {auroc:.2f} ({auroc_low:.2f} to {auroc_high:.2f}) and ECE is {ece:.2f}."
        )
        lines = [
            f"Fitted {self.method} {facts.format(**self.metrics)}",
            *describe_parts([self.recipe.config]),
            self.abstention,
        ]
        return "\n".join(str(line) for line in lines if line)

    @cached_property
    def _applier(self) -> "Applier":
        from mechuq.detector.applying import Applier  # only now, since it needs torch

        return Applier(self.recipe, needs_features=bool(self.scorer.probe_name))

    @property
    def _digest(self) -> str:
        """Of all that decides a risk. A probe that cannot be saved is known by its training alone."""
        try:
            return storage.checksum(self._content())
        except MechuqError:
            return digest([asdict(self.recipe), self.metrics])

    def _content(self) -> dict[str, Any]:
        plain = {"recipe": self.recipe, "lengths": self.lengths, "profile": self.profile, "abstention": self.abstention}
        content = {name: part and asdict(part) for name, part in plain.items()}  # type: ignore[call-overload]
        return {"metrics": self.metrics, **content, "scorer": self.scorer.to_dict()}

    def _stored_inputs(self, run: Run, method: str) -> list[Any]:
        """What the scorer takes for each example, or None."""
        if self.scorer.probe_name:
            return run.arrays(method, "features") if run.has_array(method) else [None] * len(run)
        return [None if np.isnan(score) else score for score in run.results(method)["score"]]

    def _record(self, applied: "Applied") -> Row:
        features = applied.arrays.get("features") if applied.answer.text else None
        scored = self._scored(self._risk(applied), features, self._doubts(applied))
        return {"answer": applied.answer.text, "error": None, **scored}

    def _scored(self, risk: float, features: Any, doubts: list[str]) -> Row:
        quadrant = self.profile.quadrant(features) if self.profile and features is not None else None
        return {"risk": risk, "quadrant": quadrant, "warnings": " ".join(doubts)}

    def _table(self, records: list[Row]) -> pd.DataFrame:
        table = pd.DataFrame(records, columns=SCORE_COLUMNS).astype({"risk": float})
        if self.abstention:
            table["keep"] = self.abstention.keeps(table["risk"].to_numpy())
        return table.drop(columns=["keep"] * (not self.abstention) + ["quadrant"] * (not self.profile))

    def _doubts(self, applied: "Applied") -> list[str]:
        answer = applied.answer
        return self.lengths.warnings(applied.example, len(answer.ids), answer.truncated, applied.shortened)

    def _risk(self, applied: "Applied") -> float:
        return float(self.scorer.risk([applied.arrays["features"] if self.scorer.probe_name else applied.score])[0])

    def _verdict(self, applied: "Applied") -> Verdict:
        risk, tokens, features = self._risk(applied), applied.tokens, applied.arrays.get("features")
        doubts = self._doubts(applied)
        keep = bool(self.abstention.keeps(risk)) if self.abstention else None
        if self.scorer.marks_tokens and features is not None:
            answer = applied.example.response or applied.answer.text
            return replace(marked(answer, tokens, self.method, self.scorer.marks(features)), warnings=doubts, keep=keep)
        spans = sentence_spans(tokens)
        found: dict[str, Any] = {"sentences": ["".join(tokens[span]).strip() for span in spans]}
        by_token = features if self.scorer.is_causal else applied.arrays.get("token_features")
        if self.scorer.probe_name and by_token is not None:
            found["token_risk"] = self.scorer.token_risk(by_token)
            found["sentence_risk"] = self.scorer.span_risk(by_token, spans)
        if self.profile and features is not None and tokens:
            found |= {"quadrant": self.profile.quadrant(features), "deviations": self.profile.deviations(features)}
        return Verdict(applied.answer.text, risk, self.method, tokens, keep=keep, warnings=doubts, **found)
