"""Why a model is sure or unsure of an answer, by exact ablations; and answering under an intervention."""

from mechuq.explaining.explainer import explain, generate
from mechuq.explaining.result import Explanation

__all__ = ["Explanation", "explain", "generate"]
