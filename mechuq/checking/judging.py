"""From a reader's two passes over an answer to a verdict, by the best score that applies."""

from dataclasses import replace

import numpy as np
import regex

from mechuq.checking.trained import Trained
from mechuq.data.segmenting import sentence_spans
from mechuq.detector.verdict import Evidence, Verdict, marked
from mechuq.evaluation.heldout import Marks
from mechuq.grounding import Contrast, Source, token_features, untrained
from mechuq.grounding.evidence import leaned_on

NO_SOURCE = (
    "There is no passage or tool result to check against, so the risk is only how unlikely the reader finds the "
    "answer. It is not calibrated, and is worth little: its AUROC was 0.54 on short answers, where 0.5 is chance, and "
    "no better than chance on long ones."
)
OTHER_READER = (
    "The detector was trained with {}, so this reader gives a score that needs no training, and is not calibrated."
)
IN_PARTS = (
    "The source is too long to read at once, so it was read in parts, and each sentence got the one that fits it best."
)
OWN_SOURCE = "No context or tool result was given, so the prompt itself was taken as the source."
NOT_LATIN = "The detector was trained on English, and this answer is in another script."


def verdict_on(
    answer: str, tokens: list[str], source: Source, found: Contrast, trained: Trained, has_its_reader: bool
) -> Verdict:
    """A user's own detector also judges answers without a source, since it may have been trained on such."""
    sentences = sentence_spans(tokens)
    notes = [note for note, applies in ((IN_PARTS, found.parts > 1), (OWN_SOURCE, source.is_the_prompt)) if applies]
    if has_its_reader and (source.text or not trained.is_shipped):
        method, risks = "token_probe", trained.scorer.marks(token_features(source, tokens, found))
        if trained.is_shipped and not _is_latin(answer):
            notes.append(NOT_LATIN)
    elif source.text:
        values = untrained.ungrounded(source, tokens, found)
        by_sentence = np.array([values[span].max() for span in sentences])
        method, risks = "ungrounded", Marks(values.max(), by_sentence, values, untrained.MARKED_FROM)
        notes.append(OTHER_READER.format(trained.reader["name"]))
    else:
        log_probs, method, notes = found.likelihoods[:, 0], "likelihood", [NO_SOURCE]
        by_sentence = np.array([log_probs[span].mean() for span in sentences])
        risks = Marks(-np.expm1(log_probs.mean()), -np.expm1(by_sentence), -np.expm1(log_probs), np.inf)
    leaning = leaned_on(source, tokens, found, sentences) if source.sentences else []
    cited = [source.sentences[index] for index in leaning]
    evidence = [Evidence(start, end, source.text[start:end]) for start, end in cited]
    return replace(marked(answer, tokens, method, risks), warnings=notes, evidence=evidence, source=source.text)


def _is_latin(text: str) -> bool:
    return 2 * len(regex.findall(r"\p{Latin}", text)) >= len(regex.findall(r"\p{L}", text))
