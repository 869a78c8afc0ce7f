"""From a score to the chance of a wrong answer."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import QuantileTransformer

Values = Float[np.ndarray, " n"]


@dataclass(frozen=True)
class Calibration:
    """Logistic regression on a score, or on its rank among the `knots`. It is plain numbers, for saving."""

    slope: float
    intercept: float
    knots: Float[np.ndarray, " knot"] | None = None
    ranks: Float[np.ndarray, " knot"] | None = None

    @classmethod
    def fit(cls, score: Values, wrong: Bool[np.ndarray, " n"], by_rank: bool = True) -> "Calibration":
        """Ranks suit any score but log-odds: a few huge perplexities would otherwise flatten the curve."""
        inputs, knots, ranks = score[:, None], None, None
        if by_rank:
            ranking = QuantileTransformer(n_quantiles=min(len(score), 1000), subsample=None).fit(inputs)
            knots = np.unique(ranking.quantiles_)
            inputs, ranks = ranking.transform(inputs), ranking.transform(knots[:, None])[:, 0]
        model = LogisticRegression(C=10).fit(inputs, wrong)
        return cls(float(model.coef_[0, 0]), float(model.intercept_[0]), knots, ranks)

    def __call__(self, score: Values) -> Values:
        inputs = score if self.knots is None or self.ranks is None else np.interp(score, self.knots, self.ranks)
        return expit(self.slope * inputs + self.intercept)
