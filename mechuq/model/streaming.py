"""A greedy answer token by token, with the model's view of it so far, from the passes that write it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mechuq import hooks
from mechuq.hooks.mixing import entropy
from mechuq.model import generation
from mechuq.model.generation import Prefill, Reading
from mechuq.model.model import Model
from mechuq.text.stopping import Answer, Draft


@torch.no_grad()
def read_along(model: Model, start: Prefill, draft: Draft) -> Iterator[tuple[Answer, Reading]]:
    """Write the draft, and yield it after each token that the model goes on to read."""
    seen: dict[str, Tensor] = {}
    entropies: list[float] = []
    likeliest, layers = generation.likeliest(model), range(model.n_layers)
    states = generation.read(model, start.ids, start.ids[:0], start.past).states

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        entropies.append(entropy(logits.log_softmax(-1)).item())
        return likeliest(ids, logits)

    record = hooks.record(seen, layers, ["resid_post"], positions=slice(-1, None))
    for _ in generation.steps(model, start, [draft], choose, record):
        latest = [seen[hooks.hook_name("resid_post", layer)][0].to(states.device) for layer in layers]
        states = torch.cat([states, torch.stack(latest, dim=1)])
        answer = Answer(draft.answer().text, torch.tensor(draft.ids), truncated=True)
        yield answer, Reading(torch.tensor(draft.log_probs), torch.tensor(entropies), states)
