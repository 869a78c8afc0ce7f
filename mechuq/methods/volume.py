"""How much room some hidden states take up."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

_RIDGE = 1e-3


def log_volume(rows: Float[Tensor, "row d_model"]) -> float:
    """The mean log eigenvalue of `Z Z^T + 0.001 I`, where each row of Z is centred over its features.

    This is EigenScore for a row per sample, and LLM-Check's hidden score for a row per token.
    """
    return log_volume_on_device(rows).item()


def log_volume_on_device(rows: Float[Tensor, "row d_model"]) -> Float[Tensor, ""]:
    centred = rows.double() - rows.double().mean(-1, keepdim=True)
    count, width = centred.shape
    # The smaller Gram matrix has the same eigenvalues but for zeros.
    gram = centred @ centred.T if count <= width else centred.T @ centred
    gram.diagonal().add_(_RIDGE)
    log_determinant = 2 * torch.linalg.cholesky(gram).diagonal().log().sum()
    return (log_determinant + (count - len(gram)) * math.log(_RIDGE)) / count
