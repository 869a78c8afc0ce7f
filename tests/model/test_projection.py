import pytest
import torch
from torch.testing import assert_close

from mechuq.model import projection


@pytest.mark.parametrize("one_dnn", [False, *[True] * torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("positions", [0, 1, 5, 50])
def test_every_kind_of_product_equals_the_module(one_dnn, bias, positions, monkeypatch):
    monkeypatch.setattr(projection, "MKL_IS_SLOW", one_dnn)
    torch.manual_seed(0)
    module, x = torch.nn.Linear(24, 40, bias=bias), torch.randn(2, positions, 48, requires_grad=True)
    found, expected = (layer(x[..., ::2]) for layer in (projection.Projection(module), module))
    assert_close(found, expected)
    for loss in (torch.sum, lambda y: y.square().sum()):  # the first gives a gradient with strides of zero
        assert_close(*(torch.autograd.grad(loss(y), x, retain_graph=True) for y in (found, expected)))


def test_autocast_is_respected(monkeypatch):
    monkeypatch.setattr(projection, "MKL_IS_SLOW", True)
    module, x = torch.nn.Linear(24, 40), torch.randn(10, 24)
    with torch.autocast("cpu"):
        assert_close(projection.Projection(module)(x), module(x))
