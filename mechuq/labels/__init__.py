"""Is an answer right? Rules that compare it with the references. Importing this loads neither torch nor a model."""

from mechuq.labels.lexical import exact_match, f1, is_refusal, numeric, rouge_l
from mechuq.labels.pretrained import NLI_MODEL, SIMILARITY_MODEL, CrossEncoder, bertscore
from mechuq.labels.rules import check_rule, judge

__all__ = [
    "NLI_MODEL",
    "SIMILARITY_MODEL",
    "CrossEncoder",
    "bertscore",
    "check_rule",
    "exact_match",
    "f1",
    "is_refusal",
    "judge",
    "numeric",
    "rouge_l",
]
