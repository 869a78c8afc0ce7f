from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from mechuq.engine import projection
from mechuq.labels import CrossEncoder
from tests import tiny


@pytest.mark.parametrize("one_dnn", [False, *[True] * torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("positions", [0, 1, 5, 50])
def test_every_kind_of_product_equals_the_module(one_dnn, bias, positions, monkeypatch):
    monkeypatch.setattr(projection, "MKL_IS_SLOW", one_dnn)
    torch.manual_seed(0)
    module, x = torch.nn.Linear(24, 40, bias=bias), torch.randn(2, positions, 48, requires_grad=True)
    with projection.no_weight_gradients():
        found, expected = (layer(x[..., ::2]) for layer in (projection.Projection(module), module))
    assert_close(found, expected)
    for loss in (torch.sum, lambda y: y.square().sum()):  # the first gives a gradient with strides of zero
        assert_close(*(torch.autograd.grad(loss(y), x, retain_graph=True) for y in (found, expected)))


@pytest.mark.parametrize("one_dnn", [False, *[True] * torch.backends.mkldnn.is_available()])
def test_a_helper_model_gives_the_same_logits_with_projections(one_dnn, monkeypatch, tmp_path):
    monkeypatch.setattr(projection, "MKL_IS_SLOW", one_dnn)
    helper = CrossEncoder(tiny.save_helper(tmp_path, "entailment", "neutral", "contradiction"), "cpu")
    pairs = [("the capital of France", "Paris"), ("a longer text than the other one", "Rome")]
    expected = helper.logits(pairs)
    projection.use_projections(helper.model)
    assert isinstance(helper.model.classifier.forward, projection.Projection)
    assert_close(helper.logits(pairs), expected, rtol=1e-4, atol=1e-8)


def test_autocast_is_respected(monkeypatch):
    monkeypatch.setattr(projection, "MKL_IS_SLOW", True)
    module, x = torch.nn.Linear(24, 40), torch.randn(10, 24)
    with torch.autocast("cpu"), torch.no_grad():
        assert_close(projection.Projection(module)(x), module(x))


@pytest.fixture
def memory(monkeypatch):
    """An AMD processor, with this share of its memory free."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    memory = SimpleNamespace(total=1, available=0.9)
    monkeypatch.setattr(projection, "MKL_IS_SLOW", True)
    monkeypatch.setattr(projection, "available_memory", lambda: memory.available)
    monkeypatch.setattr(projection, "total_memory", lambda: memory.total)
    return memory


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("positions", [0, 1, 5, 300])
def test_fixed_weights_change_no_product_and_no_gradient(dtype, positions):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("needs bfloat16 instructions")
    torch.manual_seed(0)
    module, x = torch.nn.Linear(24, 40, bias=False, dtype=dtype), torch.randn(1, positions, 24, dtype=dtype)
    layer = projection.Projection(module)
    with projection.fixed_weights(), projection.no_weight_gradients():
        assert_close(layer(x), module(x))
        x.requires_grad_()
        assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (layer, module)))


@pytest.mark.parametrize(("available", "is_copied"), [(0.9, True), (0.4, False)])
def test_copies_need_room_and_do_not_outlast_the_promise(memory, available, is_copied):
    memory.available = available
    module, x = torch.nn.Linear(24, 40, bias=False), torch.randn(10, 24)
    layer = projection.Projection(module)
    with projection.fixed_weights(), projection.no_weight_gradients():
        layer(x)
        module.weight.data.zero_()
        assert layer(x).any() == is_copied
    assert not layer(x).any()


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("name", ["_linear_pointwise", "_reorder_linear_weight"])
def test_one_dnn_is_not_used_if_torchs_private_calls_change(name, monkeypatch):
    assert projection._has_one_dnn()
    monkeypatch.setattr(torch.ops.mkldnn, name, lambda: None)
    assert not projection._has_one_dnn()
