"""Risks and labels whose true calibration error is known."""

import numpy as np
from scipy.special import expit, logit

# From a risk to the real chance of a wrong answer.
CHANCES = {
    "calibrated": lambda risk: risk,
    "slightly low": lambda risk: expit(logit(risk) + 0.2),
    "too low": lambda risk: expit(logit(risk) + 1),
    "too sure": lambda risk: expit(0.4 * logit(risk)),
    "too unsure": lambda risk: expit(2 * logit(risk)),
}
# The beta distributions of the risks.
SPREADS = {"even": (1, 1), "narrow": (12, 12), "mostly low": (0.5, 5)}


def answers(rng, count, group_size, chance, spread):
    """The labels, risks and groups. Answers of one group often share their risk, and their luck."""
    groups = np.arange(count) // group_size
    risk, luck = rng.beta(*spread, count), rng.random(count)
    first = groups * group_size
    risk = np.where(rng.random(count) < 0.5, risk[first], risk)
    luck = np.where(rng.random(count) < 0.7, luck[first], luck)
    return luck < chance(risk), risk, groups


def true_error(chance, spread):
    """With no binning, and no noise in the labels."""
    risk = np.random.default_rng(0).beta(*spread, 400_000)
    return np.abs(chance(risk) - risk).mean()
