"""FLUE's sampling: random mixtures of the logits that several layers give.

1. While the model runs, keep `resid_post` of the layers at the positions that predict a token.
2. Read each through the final norm and the unembedding, after a tuned lens if there is one.
3. For each of S samples, mix the layers' logits with Dirichlet weights of its own for every vocabulary entry.
4. Measure the S distributions.

Steps 2 to 4 wait until they are asked for and take a few tokens at a time. That reads the unembedding once for
many tokens, and nothing of the vocabulary's size is kept for any token.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechuq.errors import MechuqError
from mechuq.hooks.passes import Mask, Padding
from mechuq.hooks.sites import Hook, hook_name

Readout = Callable[[Float[Tensor, "batch pos d_model"]], Float[Tensor, "batch pos vocab"]]

MEASURES = ("mean_entropy", "total_entropy", "mutual_information", "surprisal")
LAST = slice(-1, None)
# So many logits are read out at once, and so many mixed. A CPU is fastest with mixtures that stay in its cache.
_CPU_SIZES, _GPU_SIZES = (2**22, 2**21), (2**26, 2**26)


class Translator(Protocol):
    """What mixing needs of a `mechuq.TunedLens`."""

    def translate(
        self, states: Float[Tensor, "*batch layer d_model"], layers: Sequence[int]
    ) -> Float[Tensor, "*batch layer d_model"]: ...

    def require_layers(self, layers: Iterable[int]) -> None: ...

    def require_readout(self, readout: Readout) -> None: ...


class Mixer:
    """Seeded Dirichlet mixtures of layers. A layer's draws depend on the seed and its index alone."""

    def __init__(
        self, readout: Readout, samples: int = 10, alpha: float = 1.0, seed: int = 0, lens: Translator | None = None
    ) -> None:
        if samples < 1 or not alpha > 0 or seed < 0:
            raise MechuqError(f"FLUE needs samples >= 1, alpha > 0 and seed >= 0, not {samples}, {alpha} and {seed}.")
        self.readout, self.samples, self.alpha, self.seed, self.lens = readout, samples, alpha, seed, lens
        self._gammas: dict[int, Tensor] = {}
        self._last_total: tuple[tuple[int, ...], Tensor] | None = None  # a block, and the sum of its gammas
        self._vocabulary = 0

    def gammas(self, layer: int, like: Float[Tensor, "... vocab"]) -> Float[Tensor, "sample vocab"]:
        """Gamma variates, which become Dirichlet weights when divided by their sum over a block of layers."""
        if layer not in self._gammas:
            shape = (self.samples, like.shape[-1])
            drawn = np.random.default_rng([self.seed, layer]).standard_gamma(self.alpha, shape, dtype=np.float32)
            # A small alpha can underflow to zero in every layer at once.
            self._gammas[layer] = torch.from_numpy(drawn).clamp_min(1e-30).to(like.device)
        return self._gammas[layer]

    def chunks(self, states: Float[Tensor, "token layer d_model"]) -> Iterator[Float[Tensor, "few layer vocab"]]:
        """The logits from every layer, for as many tokens at a time as can be mixed at once."""
        read_at_once, mixed_at_once = _CPU_SIZES if states.is_cpu else _GPU_SIZES
        done = 0
        while done < len(states):
            step = max(1, read_at_once // (states.shape[1] * self._vocabulary)) if self._vocabulary else 1
            logits = self.readout(states[done : done + step]).float()
            done, self._vocabulary = done + step, logits.shape[-1]
            yield from logits.split(max(1, mixed_at_once // (self.samples * self._vocabulary)))

    def logits(self, states: Float[Tensor, "token layer d_model"]) -> Iterable[Float[Tensor, "layer vocab"]]:
        """Each token's logits from every layer."""
        return (logits for chunk in self.chunks(states) for logits in chunk)

    def mix(
        self, logits: Float[Tensor, "*token layer vocab"], layers: Sequence[int]
    ) -> Float[Tensor, "*token sample vocab"]:
        """The log-probabilities of each sampled mixture."""
        gammas, by_layer = [self.gammas(layer, logits) for layer in layers], logits[..., None, :].unbind(-3)
        mixed = gammas[0] * by_layer[0]
        for gamma, layer_logits in zip(gammas[1:], by_layer[1:], strict=True):
            mixed.addcmul_(gamma, layer_logits)
        if self._last_total is None or self._last_total[0] != tuple(layers):
            self._last_total = tuple(layers), sum(gammas[1:], gammas[0])
        return mixed.div_(self._last_total[1]).log_softmax(-1)

    @torch.no_grad()
    def measure(
        self,
        states: Float[Tensor, "token layer d_model"],
        layers: Sequence[int],
        tokens: Int[Tensor, " token"],
        used: Bool[Tensor, "token layer"] | None = None,
    ) -> Float[Tensor, "token 4"]:
        """The four `MEASURES` of every token. `used` narrows the layers for each token."""
        if used is not None and not used.all():
            found = torch.zeros(len(states), len(MEASURES))
            blocks, block_of = used.cpu().unique(dim=0, return_inverse=True)
            for index, block in enumerate(blocks):
                alike, own = block_of == index, [layers[k] for k in block.nonzero()[:, 0].tolist()]
                found[alike] = self.measure(states[alike][:, block], own, tokens[alike])
            return found
        rows, done = [], 0
        for logits in self.chunks(self.lens.translate(states, layers) if self.lens else states):
            rows.append(ensemble_measures(self.mix(logits, layers), tokens[done : done + len(logits)]))
            done += len(logits)
        return torch.cat(rows).cpu() if rows else torch.zeros(0, len(MEASURES))


def _probabilities(log_probs: Float[Tensor, "... vocab"]) -> Float[Tensor, "... vocab"]:
    # Probabilities under e^-80 add nothing to an entropy, and denormal floats are very slow on a CPU.
    return log_probs.clamp_min(-80).exp_()


def entropy(log_probs: Float[Tensor, "... vocab"]) -> Float[Tensor, "..."]:
    return -(_probabilities(log_probs) * log_probs).sum(-1)


def ensemble_measures(
    log_probs: Float[Tensor, "*token sample vocab"], token: Int[Tensor, "*token"]
) -> Float[Tensor, "*token 4"]:
    """The mean entropy, the entropy of the mean, their difference, and the mean surprisal of the token."""
    probs = _probabilities(log_probs)
    mean = probs.mean(-2)
    mean_entropy = -probs.mul_(log_probs).sum(-1).mean(-1)
    total_entropy = -(mean * mean.log()).sum(-1)
    index = torch.as_tensor(token).to(log_probs.device, non_blocking=log_probs.is_cuda)[..., None, None]
    surprisal = -log_probs.gather(-1, index.expand(*log_probs.shape[:-1], 1)).mean((-2, -1))
    return torch.stack([mean_entropy, total_entropy, total_entropy - mean_entropy, surprisal], dim=-1)


class LayerMixture(list[Hook]):
    """A list of hooks that also holds what they have seen. `mix_layers` makes one."""

    def __init__(
        self, mixer: Mixer, layers: Sequence[int], positions: slice, attention_mask: Mask | None = None
    ) -> None:
        super().__init__((hook_name("resid_post", layer), partial(self._keep, layer=layer)) for layer in layers)
        self.mixer, self.layers, self.positions = mixer, layers, positions
        self._padding = Padding(attention_mask)
        self._seen: dict[int, list[Tensor]] = {layer: [] for layer in layers}

    def _keep(self, resid: Float[Tensor, "batch pos d_model"], hook: object, layer: int) -> None:
        if self._padding.mask is None:
            self._seen[layer].append(resid[:, self.positions].detach().clone())
            return
        rows = zip(resid.detach(), self._padding.tokens(*resid.shape[:2]), strict=True)
        kept = [row[tokens[self.positions]] for row, tokens in rows]
        self._seen[layer].append(pad_sequence(kept, batch_first=True, padding_value=torch.nan))

    def reset(self) -> None:
        """Forget the passes so far, ready for another prompt."""
        for seen in self._seen.values():
            seen.clear()

    @property
    def states(self) -> Float[Tensor, "batch token layer d_model"]:
        """The kept positions of every pass so far, in order."""
        if not all(self._seen.values()):
            raise MechuqError("The layer-mixing hooks have not run yet: pass them to the model first.")
        by_layer = [torch.cat(seen, dim=1) for seen in self._seen.values()]
        return torch.stack([states.to(by_layer[-1].device) for states in by_layer], dim=2)

    def measures(self, tokens: Int[Tensor, "batch token"]) -> dict[str, Float[Tensor, "batch token"]]:
        """The four `MEASURES` by name, given the tokens that the kept positions predicted."""
        states = self.states
        tokens = torch.atleast_2d(tokens)
        if len(tokens) != len(states) or tokens.shape[1] > states.shape[1]:
            raise MechuqError(
                f"Got tokens of shape {tuple(tokens.shape)} for {tuple(states.shape[:2])} kept positions: "
                "pass the new tokens alone, without the prompt."
            )
        flat = rearrange(states[:, : tokens.shape[1]], "batch token layer d -> (batch token) layer d")
        values = self.mixer.measure(flat, self.layers, tokens.flatten())
        return {name: column.reshape(tokens.shape) for name, column in zip(MEASURES, values.T, strict=True)}


def mix_layers(
    readout: Readout,
    layers: Iterable[int],
    samples: int = 10,
    alpha: float = 1.0,
    seed: int = 0,
    positions: slice = LAST,
    attention_mask: Mask | None = None,
    *,
    lens: Translator | None = None,
) -> LayerMixture:
    """Hooks for FLUE. They only read, so the answer never changes; call `.measures(tokens)` on them afterwards.

    Args:
        readout: Turns `resid_post` into logits: the final norm, the unembedding, and the soft cap if there is one.
        layers: The block to mix.
        samples: The number of mixtures.
        alpha: The Dirichlet's concentration. Larger values give more even mixtures.
        seed: Fixes the weights.
        positions: Those kept from each pass. The default, the last, suits `generate`.
        attention_mask: That of a padded batch. `positions` then count each row's own tokens, and a row that has
            fewer of them than another ends in NaN.
        lens: A `mechuq.TunedLens`, which translates each layer's state before the readout.
    """
    block = sorted(set(layers))
    if not block or block[0] < 0:
        raise MechuqError(f"Layer sampling needs at least one layer, counted from 0, not {block}.")
    if lens is not None:
        if not hasattr(lens, "require_readout"):
            raise MechuqError(f"lens takes a mechuq.TunedLens, not a {type(lens).__name__}.")
        lens.require_layers(block)
        lens.require_readout(readout)
    return LayerMixture(Mixer(readout, samples, alpha, seed, lens), block, positions, attention_mask)
