"""A 16-bit model's exact effects are those of the same weights in float32."""

import copy
from functools import cache, partial

import pytest
import torch

import mechuq
from mechuq import metrics
from mechuq.model.precision import is_widening
from tests import tiny

CLEAN, CORRUPT = tiny.random_ids(9), tiny.random_ids(9, seed=1)
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@cache
def models(dtype):
    narrow = tiny.hf_model().to(dtype)
    return [mechuq.Model(inner, tiny.tokenizer()) for inner in (narrow, copy.deepcopy(narrow).float())]


@pytest.fixture(params=[(torch.bfloat16, True), (torch.bfloat16, False), (torch.float16, True)], ids=str)
def pair(request):
    narrow, wide = models(request.param[0])
    narrow.fast = request.param[1]
    return narrow, wide


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        (metrics.logit_difference(5, 6), {}),
        (metrics.kl(), {"ablate": "mean"}),
        (metrics.kl(), {"method": "screened"}),
        (metrics.log_probability(5), {"method": "reference", "layers": 1}),
    ],
)
def test_patch(pair, metric, options):
    found, expected = (mechuq.patch(model, CLEAN, CORRUPT, metric, by="head", **options) for model in pair)
    assert found.exact.all()
    assert_close([found.effects, found.restored, found.clean], [expected.effects, expected.restored, expected.clean])


def test_explain(pair):
    found, expected = (mechuq.explain(model, "What is it?", answer="the capital", token=0) for model in pair)
    assert_close([found.heads, found.layers], [expected.heads, expected.layers])
    assert_close([one.effects for one in found.stretches], [one.effects for one in expected.stretches])


def test_sixteen_bits_can_be_asked_for_and_are_off():
    sweep = partial(mechuq.patch, clean=CLEAN, corrupt=CORRUPT, metric=metrics.logit_difference(5, 6), float32=False)
    found, expected = (sweep(model).effects for model in models(torch.bfloat16))
    assert 1e-3 < (found - expected).abs().max() < 0.5


def test_the_model_is_left_as_it_was_after_an_error():
    narrow, _ = models(torch.bfloat16)
    before, states = narrow.describe_weights(), narrow.states(CLEAN)

    def metric(logits):
        norm = narrow.lens.ln_final.weight
        norm.data = norm.data.to(logits.dtype)  # as bitsandbytes does to a bias
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        mechuq.patch(narrow, CLEAN, CORRUPT, metric)
    assert not is_widening()
    assert {weight.dtype for weight in narrow.lens.parameters()} == {torch.bfloat16}
    assert narrow.describe_weights() == before
    torch.testing.assert_close(narrow.states(CLEAN), states, atol=0, rtol=0)
