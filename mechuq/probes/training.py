"""The training loop of every neural probe."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from mechuq.probes.base import Rows, inner_splits

Weights = dict[str, Shaped[np.ndarray, "..."]]
Loss = Callable[[nn.Module, Rows], Float[Tensor, ""]]

INFERENCE_BATCH = 512


@dataclass(frozen=True)
class Schedule:
    """Adam's settings. With a `patience`, a fifth of the data is held out: the rate halves when the loss there stalls
    for five epochs, training ends when it stalls for `patience`, and the best epoch's weights are kept."""

    learning_rate: float
    batch_size: int
    epochs: int
    patience: int | None
    weight_decay: float = 0.0


def train(
    build: Callable[[], nn.Module],
    loss: Loss,
    labels: Int[np.ndarray, " n"],
    groups: ArrayLike | None,
    schedule: Schedule,
    seed: int | None,
) -> tuple[Weights, list[float]]:
    """Fit `build()` to the mean `loss(network, rows)`. Returns its weights, and each epoch's held-out loss."""
    rng = np.random.default_rng(seed)
    splits = [] if schedule.patience is None else inner_splits(labels, groups, seed)
    rows, held_out = splits[0] if splits else (np.arange(len(labels)), None)
    history: list[float] = []
    with _isolated(int(rng.integers(2**63))):
        with torch.device("cpu"):
            network = build().float()
        # Adam's overhead is per tensor, so it updates one flat tensor of which the parameters are views.
        parameters = list(network.parameters())
        flat = parameters_to_vector(parameters).detach()
        vector_to_parameters(flat, parameters)
        optimizer = torch.optim.Adam([flat], schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=5)
        best = _weights(network)
        for epoch in range(schedule.epochs):
            network.train()
            for batch in batches(rng.permutation(rows), schedule.batch_size):
                gradients = torch.autograd.grad(loss(network, batch), parameters)
                flat.grad = torch.cat([gradient.flatten() for gradient in gradients])
                optimizer.step()
            if held_out is None:
                best = _weights(network)
                continue
            history.append(_held_out_loss(network, loss, held_out))
            plateau.step(history[-1])
            stalled = epoch - np.argmin(history)
            if stalled == 0:
                best = _weights(network)
            elif stalled == schedule.patience:
                break
    return best, history


def restore(build: Callable[[], nn.Module], weights: Weights) -> nn.Module:
    """The trained network, ready to predict. Building it on the meta device draws no random numbers."""
    with torch.device("meta"):
        network = build()
    network.load_state_dict({name: torch.tensor(array, device="cpu") for name, array in weights.items()}, assign=True)
    return network.eval().requires_grad_(False)


def batches(rows: Rows, size: int) -> list[Rows]:
    """A last batch of one joins the batch before it, since BatchNorm cannot train on one row."""
    return np.split(rows, range(size, len(rows) - 1, size))


def as_tensor(array: Shaped[np.ndarray, "*shape"]) -> Float[Tensor, "*shape"]:
    return torch.from_numpy(array.astype(np.float32, copy=False))


@contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """Our own random stream, gradients on, and one thread, which suits matrices this small. All is put back after."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)


@torch.no_grad()
def _held_out_loss(network: nn.Module, loss: Loss, rows: Rows) -> float:
    network.eval()
    return sum(loss(network, batch).item() * len(batch) for batch in batches(rows, INFERENCE_BATCH)) / len(rows)


def _weights(network: nn.Module) -> Weights:
    return {name: tensor.numpy().copy() for name, tensor in network.state_dict().items()}
