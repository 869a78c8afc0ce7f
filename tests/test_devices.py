"""Every method on a GPU against the CPU. A pretended GPU checks where tensors lie; the tests marked gpu need CUDA."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import mechuq
from benchmarks.shapes import LLAMA_8B, random_llama
from mechuq.dud import trace_ids
from mechuq.methods.registry import requests
from mechuq.model import generation
from tests import tiny
from tests.pretend_gpu import PretendGPU, move

PROMPT, ANSWER = tiny.random_ids(14), tiny.random_ids(3, seed=1)
TRACERS = [{}, {"restore": "answer"}, {"method": "gradient"}]
WITHOUT_HELPERS = [request.name for request in requests("all", {}, "default") if not request.helper_models]
TWO_GPUS = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
TWO_GPUS |= {f"model.layers.{layer}": layer // 2 for layer in range(tiny.N_LAYERS)}


@pytest.fixture
def pretended(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 2**30))
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: {})
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: None)

    def load(folder, device_map=None):
        model = mechuq.load(folder, "cpu")
        for name, index in (device_map or {"": 0}).items():
            move(model.lens.original_model.get_submodule(name), f"cuda:{index}")
        return model

    return load


def assert_runs_as_on_the_cpu(model, on_cpu, tmp_path, methods=WITHOUT_HELPERS, mode=None):
    examples = [mechuq.Example(f"e{i}", "Why? " * i, references=["So."]) for i in range(1, 6)]
    flue = {"epsilon": 1.0, "calibration_examples": 2}
    options = {"shots": 1, "limit": 3, "decoding": mechuq.Decoding(3), "settings": {"flue": flue, "flue_mean": flue}}
    expected = mechuq.run(on_cpu, examples, tmp_path / "cpu", methods, progress=False, **options)
    with mode or nullcontext():
        assert model.device.type == "cuda"
        found = mechuq.run(model, examples, tmp_path / "gpu", methods, progress=False, **options)
    assert found.summary().splitlines()[1:] == expected.summary().splitlines()[1:]  # the failures
    assert found.table["answer"].equals(expected.table["answer"])
    for name in methods:
        np.testing.assert_allclose(*(run.results(name)["score"] for run in (found, expected)), atol=1e-2, rtol=1e-2)
        if expected.has_array(name):
            pairs = zip(found.arrays(name, "features"), expected.arrays(name, "features"), strict=True)
            assert all(np.allclose(*pair, atol=1e-2, rtol=1e-2) for pair in pairs), name


def test_the_pretence_notices_a_stray_tensor():
    with PretendGPU(), pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_no_method_mixes_devices(pretended, folder_of, model_of, tmp_path, name):
    assert_runs_as_on_the_cpu(pretended(folder_of(name)), model_of(name), tmp_path, mode=PretendGPU())


def test_tensors_follow_a_model_over_two_devices(pretended, folder_of, model, tmp_path):
    # These two read attention patterns through TransformerLens, where it is accelerate that moves the tensors.
    methods = [name for name in WITHOUT_HELPERS if name not in ("llm_check", "icr")]
    assert_runs_as_on_the_cpu(pretended(folder_of("llama"), TWO_GPUS), model, tmp_path, methods, PretendGPU())


@pytest.mark.parametrize("options", TRACERS)
def test_a_trace_waits_for_the_gpu_only_to_fetch_its_results(pretended, folder_of, options):
    model = pretended(folder_of("llama"))
    with PretendGPU() as gpu:
        assert model.embedding_spread
        gpu.waits = 0
        trace_ids(model, PROMPT, ANSWER, **options)
    assert 0 < gpu.waits <= 4


def test_generation_waits_for_the_gpu_once_a_step(pretended, folder_of):
    model = pretended(folder_of("llama"))
    with PretendGPU() as gpu:
        starts = [generation.prefill(model, ids) for ids in (PROMPT, PROMPT[:5])]
        answers = generation.greedy_batch(model, starts, mechuq.Decoding(6, multiline=True))
    assert gpu.waits == max(len(answer.ids) for answer in answers) == 6


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_cuda_gives_the_results_of_the_cpu(folder_of, model_of, tmp_path, name):
    assert_runs_as_on_the_cpu(mechuq.load(folder_of(name), "cuda"), model_of(name), tmp_path)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_spread_over_gpus_gives_the_results_of_the_cpu(folder_of, model, tmp_path):
    assert_runs_as_on_the_cpu(mechuq.load(folder_of("llama"), TWO_GPUS), model, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("options", TRACERS)
def test_bfloat16_on_cuda_is_near_float32(folder_of, model, options):
    half = mechuq.load(folder_of("llama"), "cuda", "bfloat16")
    found, expected = (trace_ids(one, PROMPT, ANSWER, **options).log_effects for one in (half, model))
    assert half.fused
    assert (found - expected).norm() < 0.3 * expected.norm()


@pytest.mark.gpu
def test_an_8b_model_traces_2000_tokens_in_40_gigabytes():
    if (total := torch.cuda.mem_get_info()[1]) < 40e9:
        pytest.skip("needs 40 GB")
    torch.cuda.set_per_process_memory_fraction(40e9 / total)
    try:
        model = random_llama(**LLAMA_8B, device="cuda", dtype=torch.bfloat16)
        for options in TRACERS:
            assert trace_ids(model, tiny.random_ids(2000), tiny.random_ids(32), **options).log_effects.shape == (2, 32)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
