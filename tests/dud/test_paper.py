"""The page of plain hooks against Hugging Face's own, and the fast trace against the page."""

import pytest
import torch
from torch.testing import assert_close

from mechuq import Edit
from mechuq.dud import paper, trace_ids
from tests import oracle, tiny

PROMPT, ANSWER = tiny.random_ids(9), tiny.random_ids(3, seed=1)
NOISE = 0.3 * torch.randn(9, tiny.D_MODEL, generator=torch.Generator().manual_seed(2))


@pytest.mark.parametrize("forked", [False, True])
@pytest.mark.parametrize("name", [name for name in tiny.MODELS if name.startswith(("llama", "gemma2"))])
def test_the_three_runs_equal_hugging_face_hooks(model_of, name, forked):
    runs = paper.three_runs(model_of(name).lens, PROMPT, ANSWER, NOISE, forked=forked)
    assert_close(tuple(runs), oracle.trace(tiny.hf_model(name), PROMPT, ANSWER, NOISE), atol=1e-3, rtol=0)


def test_the_fast_scores_are_the_papers(model):
    probabilities = [run.exp() for run in paper.three_runs(model.lens, PROMPT, ANSWER, NOISE)]
    found = trace_ids(model, PROMPT, ANSWER, NOISE)
    assert_close(found.total_effect, paper.total_effect(*probabilities[:2]), atol=1e-6, rtol=1e-3)
    assert_close(found.scores, paper.token_scores(*probabilities).mean(-1), atol=1e-4, rtol=1e-3)
    assert torch.equal(found.ids, torch.cat([PROMPT, ANSWER]))


@pytest.mark.parametrize("method", ["exact", "reference"])
@pytest.mark.parametrize(("given", "placed"), [([3, 10], [3, 10]), ([-1], [8]), (slice(-3, None), slice(6, None))])
def test_a_standing_edit_acts_in_every_run(model, method, given, placed):
    noise = NOISE * (torch.arange(9) > 4)[:, None]
    with model.lens.hooks(fwd_hooks=Edit.ablate("attn_out", 1, positions=placed).hooks()):
        runs = paper.three_runs(model.lens, PROMPT, ANSWER, noise)
    with model.edited([Edit.ablate("attn_out", 1, positions=given)]):
        found = trace_ids(model, PROMPT, ANSWER, noise, method=method)
    assert_close((found.p_clean.log(), found.p_corrupt.log(), found.p_restored.log()), tuple(runs), atol=1e-3, rtol=0)
