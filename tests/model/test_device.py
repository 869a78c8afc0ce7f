"""Choosing a device and a dtype, and finding how much memory there is."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

import mechuq
from mechuq import MechuqError
from mechuq.engine import memory
from mechuq.model import device
from tests import tiny
from tests.pretend_gpu import PretendGPU

GB = 2**30


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 17.9 GB, other allocations: 1.2 MB, max allowed: 18.1 GB).",
        "Invalid buffer size: 19.2 GB",
        "[enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not enough memory: you tried to allocate 9",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
    ],
)
def test_each_backends_way_to_run_out_of_memory_is_known(message):
    assert device.is_out_of_memory(RuntimeError(message))
    assert not device.is_out_of_memory(ValueError(message))


def test_this_torchs_own_way_is_known_and_no_other_error():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert device.is_out_of_memory(raised.value)
    assert not device.is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


def test_a_model_that_does_not_fit_is_one_line(folder_of, monkeypatch):
    def too_large(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 112.00 MiB.")

    folder = folder_of("llama")
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", too_large)
    with PretendGPU(), pytest.raises(MechuqError, match=r"does not fit .* cuda:1, which has 1 GB: use a 16-bit"):
        mechuq.load(folder, "cuda:1")


@pytest.mark.parametrize(
    ("capability", "saved", "weights", "expected"),
    [
        ((8, 0), torch.bfloat16, 7e9, "auto"),
        ((7, 5), torch.bfloat16, 1e9, torch.float32),
        ((7, 5), torch.bfloat16, 3e9, torch.float16),
        ((7, 0), None, 3e9, torch.float16),
        ((7, 5), torch.float16, 1e9, "auto"),
    ],
)
def test_only_a_card_that_has_bfloat16_gets_it(monkeypatch, capability, saved, weights, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capability)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (GB, 15 * GB))
    assert device.chosen_dtype(None, "cuda", saved, lambda: weights) == expected
    assert device.chosen_dtype(None, {"": 0}, saved, lambda: weights) == expected
    assert device.chosen_dtype(None, "mps", saved, lambda: weights) == torch.float32


def test_a_t4_loads_a_bfloat16_checkpoint_in_float32_unless_told(tmp_path):
    tiny.hf_model(num_hidden_layers=1).bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with PretendGPU(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda gpu: (7, 5))
        assert mechuq.load(tmp_path, "cuda").dtype == torch.float32
        with pytest.warns(UserWarning, match="only emulates bfloat16"):
            assert device.chosen_dtype("bfloat16", "cuda", None, int) == "bfloat16"


@pytest.mark.skipif(os.name != "posix" or torch.cuda.is_available(), reason="a shell script stands in for the driver")
def test_a_gpu_that_torch_cannot_use_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(device, "_unusable_gpu", device._unusable_gpu.__wrapped__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert device.chosen_device() == "cpu" and not caplog.text

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert device.chosen_device("cpu") == "cpu" and not caplog.text
    assert device.chosen_device() == "cpu" and "There is a GPU (Tesla T4), but torch" in caplog.text
    with pytest.raises(MechuqError, match=r"not available here\. There is a GPU"):
        device.chosen_device("cuda")

    caplog.clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.chosen_device() == "cpu" and not caplog.text


@pytest.mark.parametrize(
    ("own", "files", "variables"),
    [
        ("0::/", {"memory.max": GB}, {}),
        ("0::/", {"memory.max": "max", "memory.high": GB}, {}),
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": GB}, {}),
        ("4:memory:/job\n1:cpu:/\n0::/", {"memory/job/memory.limit_in_bytes": GB}, {}),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": GB}, {}),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, {"SLURM_MEM_PER_NODE": "1024"}),
        (None, {}, {"SLURM_MEM_PER_CPU": "256", "SLURM_CPUS_ON_NODE": "4"}),
        ("0::/", {"memory.max": GB}, {"SLURM_MEM_PER_NODE": "0"}),
    ],
)
def test_memory_is_planned_by_a_containers_or_a_jobs_limit(model, tmp_path, monkeypatch, own, files, variables):
    for name, content in (files | ({"own": own} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(device, "_CGROUPS", tmp_path)
    monkeypatch.setattr(device, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "SLURM" not in k} | variables)
    monkeypatch.setattr(memory, "total_memory", device.total_memory.__wrapped__)
    assert memory.budget(model) == (GB - 4 * model.n_weights) // 4


def test_a_spread_model_is_planned_by_its_fullest_gpu(model, monkeypatch):
    monkeypatch.setattr(type(model), "device", torch.device("cuda:0"))
    monkeypatch.setattr(model.lens.original_model, "hf_device_map", {"model": 0, "lm_head": 1}, raising=False)
    monkeypatch.setattr(memory, "free_memory", lambda gpu: [8 * GB, 2 * GB][gpu.index])
    assert memory.budget(model) == GB


def test_a_command_says_its_device_and_dtype(command, folder_of, caplog):
    command(f"run --model {folder_of('llama')} --data demo --out run --methods length --limit 1 --device cpu")
    assert f"Loaded {folder_of('llama')} on cpu, in float32." in caplog.messages
