"""What `benchmarks.engine` measures in each commit. It uses only what both of them offer."""

from functools import lru_cache
from importlib import import_module
from tempfile import TemporaryDirectory

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import mechuq
from benchmarks.shapes import LLAMA_8B, SMOLLM_135M, random_hugging_face, random_llama
from benchmarks.timing import SMALL, now, peak_megabytes
from mechuq import hooks
from mechuq.dud import trace_ids

SHARED, NOISED, ANSWER = 415, 125, 6
# Operations do not depend on a model's width, so those that only count them are narrow.
NARROW = {"width": 64, "mlp": 128, "heads": 4, "key_heads": 2, "vocabulary": 49152}
SHAPES = {
    "narrow-llama": NARROW | {"layers": 32},
    "narrow-gemma2": NARROW | {"layers": 32, "kind": "gemma2"},
    "gemma2": SMOLLM_135M | {"layers": 26, "heads": 8, "key_heads": 4, "kind": "gemma2"},
    "large-vocabulary": SMOLLM_135M | {"layers": 8, "vocabulary": 128_000},
    "8b": LLAMA_8B | {"device": "cuda", "dtype": torch.bfloat16},
}


def offered(name, home):
    """Earlier commits have it in `mechuq.model`."""
    return getattr(import_module("mechuq.model"), name, None) or getattr(import_module(home), name)


@lru_cache(maxsize=1)
def model_of(name):
    return random_llama(AutoTokenizer.from_pretrained(SMALL), **SHAPES[name]) if name in SHAPES else mechuq.load(name)


def run(name, data, count, methods):
    """Its seconds, and each example's prompt and answer ids."""
    model, examples = model_of(name), mechuq.read_examples(data)
    start = mechuq.run  # its imports, and the model's two measurements of itself, belong to loading
    assert model.fingerprint and model.embedding_spread
    with TemporaryDirectory() as folder:
        began = now()
        done = start(model, examples, folder, methods, limit=count, progress=False)
        seconds = now() - began
    prompter = offered("Prompter", "mechuq.model.prompts")(model.text, shots=done.shots)
    prompts = [prompter.prompt(examples[position]).ids.tolist() for position in done.answers["position"]]
    return seconds, prompts, [list(ids) for ids in done.answers["answer_ids"]]


def floor_operations(name, prompts, answers):
    """Two for each weight and token, with the shots counted once."""
    shots = next(place for place, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1)
    tokens = shots + sum(len(prompt) - shots + len(answer) for prompt, answer in zip(prompts, answers, strict=True))
    source = model_of(name).lens.original_model
    with torch.device("meta"):  # the bridge has copies of some weights
        return 2 * AutoModelForCausalLM.from_config(source.config).num_parameters() * tokens


def matrix_rate(name):
    """Operations a second, on a product of large square matrices, by the fastest library that mechuq knows."""
    from mechuq.engine.projection import product

    model, best = model_of(name), 0.0
    square = torch.randn(2 * [2048 if model.device.type == "cpu" else 16384], dtype=model.dtype, device=model.device)
    for _ in range(8):
        began = now()
        product(square, square)
        best = max(best, 2 * len(square) ** 3 / (now() - began))
    return best


@torch.no_grad()
def generate(name, prompts, batch_size):
    """The seconds of Hugging Face's `generate`, on prompts sorted by length, each until its line ends."""
    model = model_of(name)
    if name in SHAPES:
        source = random_hugging_face(**SHAPES[name], attention="sdpa")
    else:
        source = AutoModelForCausalLM.from_pretrained(name, dtype=model.dtype).to(model.device)
    pieces = model.tokenizer.batch_decode([[token] for token in range(len(model.tokenizer))])
    stops = [*model.stop_ids, *(token for token, piece in enumerate(pieces) if "\n" in piece)]
    prompts, began = sorted(prompts, key=len), now()
    for first in range(0, len(prompts), batch_size):
        some = prompts[first : first + batch_size]
        pads = [len(some[-1]) - len(prompt) for prompt in some]
        ids = torch.tensor([[stops[0]] * pad + prompt for pad, prompt in zip(pads, some, strict=True)])
        mask = torch.arange(ids.shape[1]) >= torch.tensor(pads)[:, None]
        options = {"max_new_tokens": 32, "do_sample": False, "eos_token_id": stops, "pad_token_id": stops[0]}
        source.generate(ids.to(model.device), attention_mask=mask.long().to(model.device), **options)
    return now() - began


class Launches(TorchDispatchMode):
    """Counts the operations that compute something. Views and allocations do not."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_free = function.is_view or any(word in function.__name__ for word in ("empty", "_unsafe_view", "detach"))
        self.count += not is_free
        return function(*args, **kwargs or {})


def launches(name, data, count, methods):
    """For each answer of a run."""
    assert model_of(name).fingerprint and model_of(name).embedding_spread
    with Launches() as counted:
        run(name, data, count, methods)
    return counted.count / count


@lru_cache(maxsize=1)
def _traced(name, shared, noised, answer):
    model = model_of(name)
    ids = torch.randint(100, 40_000, (shared + noised + answer,), generator=torch.Generator().manual_seed(0))
    noise, prefix = (
        mechuq.Noise().draw(model, torch.arange(shared + noised) >= shared)[0],
        offered("PrefixCache", "mechuq.engine")(model),
    )
    assert prefix.past(ids[:shared]).length and model.embedding_spread
    return model, ids[:-answer], ids[-answer:], noise, prefix


def trace(name, restore="all"):
    """The seconds of a lone exact trace of a three-shot SQuAD answer, whose shots are cached."""
    model, prompt, answer, noise, prefix = _traced(name, SHARED, NOISED, ANSWER)
    began = now()
    trace_ids(model, prompt, answer, noise, restore, prefix=prefix)
    return now() - began


@torch.no_grad()
def plain_loop(name):
    """Those of the plain loop's 2L + 2 equal passes, from one of them."""
    model, prompt, answer, noise, _ = _traced(name, SHARED, NOISED, ANSWER)
    ids, clean = torch.cat([prompt, answer[:-1]])[None].to(model.device), {}
    model.plain_states(ids, hooks.record(clean, [0]))
    began = now()
    model.lens.run_with_hooks(ids, fwd_hooks=hooks.noise(noise) + hooks.restore(clean, 0, "mlp_out"))
    return (now() - began) * (2 * model.n_layers + 2)


def gradient_megabytes(name, tokens):
    model, prompt, answer, noise, prefix = _traced(name, 10, 30, tokens)
    return peak_megabytes(lambda: trace_ids(model, prompt, answer, noise, method="gradient", prefix=prefix))
