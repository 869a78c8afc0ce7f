"""Every method on a GPU against the CPU. A pretended GPU checks where tensors lie; the tests marked gpu need CUDA."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import torch

import mechuq
from benchmarks.shapes import LLAMA_8B, random_llama
from mechuq.dud import trace_ids
from mechuq.engine import greedy, prefill
from mechuq.engine.generation import draw_samples
from mechuq.methods.config import configure
from mechuq.model.prompts import Prompt
from tests import tiny
from tests.pretend_gpu import PretendGPU

PROMPT, ANSWER = tiny.random_ids(14), tiny.random_ids(3, seed=1)
TRACERS = [{}, {"restore": "answer"}, {"method": "gradient"}]
WITHOUT_HELPERS = [request.name for request in configure("all", {}, "default") if not request.helper_models]
RUNS_ON_THE_CPU = {}
TWO_GPUS = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
TWO_GPUS |= {f"model.layers.{layer}": layer // 2 for layer in range(tiny.N_LAYERS)}


@pytest.fixture(scope="module")
def pretended():
    @cache
    def load(folder, device="cuda"):
        with PretendGPU():
            return mechuq.load(folder, device)

    return load


def assert_runs_as_on_the_cpu(model, on_cpu, tmp_path, mode=None):
    methods = WITHOUT_HELPERS
    examples = [mechuq.Example(f"e{i}", "Why? " * i, references=["So."]) for i in range(1, 6)]
    flue = {"epsilon": 1.0, "calibration_examples": 2}
    options = {"shots": 1, "limit": 3, "decoding": mechuq.Decoding(3), "settings": {"flue": flue, "flue_mean": flue}}
    if on_cpu not in RUNS_ON_THE_CPU:
        RUNS_ON_THE_CPU[on_cpu] = mechuq.run(on_cpu, examples, tmp_path / "cpu", methods, progress=False, **options)
    expected = RUNS_ON_THE_CPU[on_cpu]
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
    assert_runs_as_on_the_cpu(pretended(folder_of("llama"), "auto"), model, tmp_path, mode=PretendGPU())


def test_llm_check_factorises_on_the_models_device(pretended, folder_of, tmp_path, monkeypatch):
    model, places, cholesky = pretended(folder_of("llama")), set(), torch.linalg.cholesky
    monkeypatch.setattr(torch.linalg, "cholesky", lambda gram: places.add(gram.device.type) or cholesky(gram))
    with PretendGPU():
        mechuq.run(model, [mechuq.Example("e", "Who?", response="Ann")], tmp_path, "llm_check", progress=False)
    assert places == {"cuda"}


@pytest.mark.parametrize("options", TRACERS)
def test_a_trace_waits_for_the_gpu_only_to_fetch_its_results(pretended, folder_of, options):
    model = pretended(folder_of("llama"))
    with PretendGPU() as gpu:
        trace_ids(model, PROMPT, ANSWER, **options)
    assert 0 < gpu.waits <= 4 + 1  # and once for the spread of the embeddings


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_generation_waits_for_the_gpu_every_fourth_step(pretended, folder_of, name):
    model = pretended(folder_of(name))
    with PretendGPU() as gpu:
        starts = prefill(model, [Prompt(PROMPT), Prompt(PROMPT[:5])])
        generated = greedy(model, starts, mechuq.Decoding(12, multiline=True))
    assert max(len(answer.ids) for answer, _ in generated) == 12 and gpu.waits == 3


@pytest.mark.parametrize("multiline", [False, True])
def test_samples_that_end_between_waits_are_those_of_the_cpu(pretended, folder_of, model, monkeypatch, multiline):
    def sampled(model):
        monkeypatch.setattr(model, "stop_ids", frozenset(range(0, tiny.VOCABULARY, 15)))
        monkeypatch.setattr(
            model.text, "decode", lambda ids: "".join(["a", " ", "b", "\n", "c.\n"][i % 9 // 2] for i in ids)
        )
        starts = prefill(model, [Prompt(PROMPT), Prompt(PROMPT[:5])])
        return [one for own in draw_samples(model, starts, mechuq.Decoding(12, multiline), [0, 1], 20) for one in own]

    expected, on_gpu = sampled(model), pretended(folder_of("llama"))
    with PretendGPU() as gpu:
        found = sampled(on_gpu)
    assert len({len(sample.ids) for sample in expected}) > 3 and gpu.waits <= 4
    assert [sample.ids.tolist() for sample in found] == [sample.ids.tolist() for sample in expected]
    torch.testing.assert_close([one.state for one in found], [one.state for one in expected], atol=1e-4, rtol=0)


def test_a_runs_waits_do_not_grow_with_its_examples(pretended, folder_of, tmp_path):
    model, waits = pretended(folder_of("llama")), []
    for count in (4, 24):
        examples = [mechuq.Example(f"e{i}", f"Why {i}?") for i in range(count)]
        with PretendGPU() as gpu:
            options = {"decoding": mechuq.Decoding(8, multiline=True), "progress": False}
            mechuq.run(model, examples, tmp_path / str(count), ["perplexity", "token_entropy"], **options)
        waits.append(gpu.waits)
    assert waits[1] <= min(waits[0], 5 + 3)  # three are for checksums of the weights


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
    assert half.is_fast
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
