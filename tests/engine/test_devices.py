"""Everything on a GPU against the CPU. A pretended GPU checks where tensors lie; the tests marked gpu need CUDA."""

import inspect
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

import mechuq
from benchmarks.shapes import LLAMA_8B, random_llama
from mechuq.dud import trace_ids
from mechuq.engine import greedy, prefill
from mechuq.engine.generation import draw_samples
from mechuq.labels import CrossEncoder
from mechuq.model.prompts import Prompt
from tests import tiny
from tests.entry_points import CALLS, assert_same, fitted
from tests.pretend_gpu import PretendGPU

PROMPT, ANSWER = tiny.random_ids(14), tiny.random_ids(3, seed=1)
TRACERS = [{}, {"restore": "answer"}, {"method": "gradient"}]
TWO_GPUS = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
TWO_GPUS |= {f"model.layers.{layer}": layer // 2 for layer in range(tiny.N_LAYERS)}


@pytest.fixture(scope="module")
def pretended():
    @cache
    def load(folder, device="cuda"):
        with PretendGPU():
            return mechuq.load(folder, device)

    return load


@pytest.fixture(scope="module")
def on_cpu(model_of):
    return cache(lambda name, call: CALLS[call](model_of(name)))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(2), "same device"),
        (lambda x: torch.nn.Parameter(x).data[None] * x.to("cuda:1"), "same device"),
        (lambda x: torch.stack([x[0], torch.tensor(1.0)]), "same device"),
        (lambda x: torch.ones(2)[x > 0], "indices should be"),
        (lambda x: x.numpy(), "to numpy"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (lambda x: x.to("mps").double(), "float64"),
        (lambda x: x.cpu().to("mps", non_blocking=True), "does not block"),
    ],
)
def test_the_pretence_notices(fault, message):
    with PretendGPU(), pytest.raises((RuntimeError, TypeError), match=message):
        fault(torch.ones(2, device="cuda:0"))


def test_every_public_function_of_a_model_is_tried():
    functions = [name for name in mechuq.__all__ if inspect.isfunction(getattr(mechuq, name))]
    taking = {name for name in functions if "model" in inspect.signature(getattr(mechuq, name)).parameters}
    assert taking - {"add_label"} <= CALLS.keys()  # whose model is the name of a judge


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("name", "device"), [("llama", "mps"), ("gpt2", "auto")])  # a drill tries more
def test_a_pretended_gpu_gives_the_results_of_the_cpu(pretended, folder_of, on_cpu, name, device, call):
    model = pretended(folder_of(name), device)
    with PretendGPU():
        assert model.device.type != "cpu"
        found = CALLS[call](model)
    assert_same(found, on_cpu(name, call), call)


@pytest.mark.parametrize(("name", "device"), [("llama", "mps"), ("gpt2", "auto")])
def test_paths_directions_and_patterns_give_the_results_of_the_cpu(pretended, folder_of, model_of, name, device):
    rows, metric = torch.eye(tiny.D_MODEL)[:2], mechuq.metrics.entropy()
    edits = [mechuq.Edit.project("mlp_out", 2, rows), mechuq.Edit("attn_scores", 3, "scale", torch.ones(1), keys=[1])]
    sweeps = [
        {"to": [("q", 1, 0), ("mlp", 2), "logits"], "sites": "pattern", "heads": [(0, 1)]},
        {"to": ("v", 3), "through_mlps": True, "along": rows, "by": "direction"},
        {"along": rows, "by": "direction", "method": "gradient"},
    ]

    def results(model):
        found = [mechuq.patch(model, PROMPT[:4], PROMPT[4:8], metric, layers=0, **one).effects for one in sweeps]
        return [*found, mechuq.measure(model, PROMPT, metric, edits)]

    model = pretended(folder_of(name), device)
    with PretendGPU():
        found = results(model)
    assert_same(found, results(model_of(name)), "patch")


def test_a_users_own_spread_model_is_watched_and_scored(model, folder_of):
    def verdicts(device):
        plain = AutoModelForCausalLM.from_pretrained(folder_of("llama"), device_map=device)
        with detector.watch(plain, model.tokenizer) as seen:
            written = plain.generate(PROMPT[None].to(plain.device), max_new_tokens=2, pad_token_id=2)
        return seen.verdicts(written), detector.score((plain, model.tokenizer), "Who?")

    detector = fitted(model)
    with PretendGPU():
        found = verdicts("auto")
    assert_same(found, verdicts("cpu"), "watch")


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_helper_model_gives_the_results_of_the_cpu(tmp_path, device):
    folder, pairs = tiny.save_helper(tmp_path, "neutral", "entailment"), [("a b", "c"), ("d", "e f")]
    with PretendGPU():
        found = CrossEncoder(folder, device).logits(pairs)
    assert_same(found, CrossEncoder(folder, "cpu").logits(pairs), "helper")


def test_falcon_is_spread_though_its_adapter_replaces_forward(pretended, folder_of, on_cpu):
    model = pretended(folder_of("falcon"), "auto")
    with PretendGPU():
        found = CALLS["trace"](model)  # its final norm and its tied unembedding lie apart, as in Cohere and BLOOM
    assert_same(found, on_cpu("falcon", "trace"), "trace")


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
        monkeypatch.setattr(model.text, "piece", lambda token: model.text.decode([token]))  # which caches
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
def test_cuda_gives_the_results_of_the_cpu(folder_of, on_cpu, name):
    model = mechuq.load(folder_of(name), "cuda")
    for call in CALLS:
        assert_same(CALLS[call](model), on_cpu(name, call), call)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_spread_over_gpus_gives_the_results_of_the_cpu(folder_of, on_cpu):
    model = mechuq.load(folder_of("llama"), TWO_GPUS)
    for call in CALLS:
        assert_same(CALLS[call](model), on_cpu("llama", call), call)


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
