import copy

import pytest
import torch

import mechuq
from mechuq.model import precision
from mechuq.model.precision import in_float32
from tests import tiny

IDS = tiny.random_ids(12)


@pytest.mark.parametrize("architecture", [*tiny.SUPPORTED, *tiny.FURTHER])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_pass_equals_that_of_a_float32_copy(architecture, dtype, monkeypatch):
    monkeypatch.setattr(precision, "_CPU_WEIGHTS", 1000)
    narrow = tiny.hf_model(architecture).to(dtype)
    expected = copy.deepcopy(narrow).float()(IDS[None]).logits
    with torch.autocast("cpu"), in_float32(narrow):
        torch.testing.assert_close(narrow(IDS[None]).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "mixtral"])
@torch.no_grad()
def test_both_paths_are_widened(architecture):
    narrow = tiny.hf_model(architecture).bfloat16()
    expected = copy.deepcopy(narrow).float()(IDS[None]).logits
    model = mechuq.Model(narrow, tiny.tokenizer())
    for model.fast in (True, False):
        with in_float32(model.lens):
            torch.testing.assert_close(model.readout(model.states(IDS)), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_quantised_model_keeps_its_precision():
    narrow = tiny.hf_model().bfloat16()
    narrow.is_quantized = True
    with in_float32(narrow):
        assert narrow(IDS[None]).logits.dtype == torch.bfloat16


@pytest.mark.parametrize(("switch", "on"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_tf32_is_off_inside_and_as_it_was_afterwards(switch, on, request):
    matmul = torch.backends.cuda.matmul
    if not hasattr(matmul, "fp32_precision"):
        pytest.skip("needs a newer torch")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    setattr(matmul, switch, on)
    with in_float32(torch.nn.Identity()):
        assert matmul.fp32_precision == "ieee"
    assert getattr(matmul, switch) == on
