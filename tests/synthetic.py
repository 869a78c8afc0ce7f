"""A run folder of made-up results, with the shapes and probes of the real methods. It needs no model."""

import json
from dataclasses import replace

import numpy as np

from mechuq import Example, open_run
from mechuq.methods.config import MethodConfig
from mechuq.runs.folder import Folder, example_to_row

MARKUP = '<img src=x onerror="window.attacked=1"></script> & $x$'
PLAIN = [
    "perplexity", "sequence_probability", "token_entropy", "flue_mean", "mc_dropout", "ln_entropy", "sar",
    "semantic_entropy", "semantic_entropy_discrete", "eigenscore", "p_true", "verbalized", "length", "rauq",
    "cocoa", "least_likely_token",
]  # fmt: skip
TRAINED = {
    "dud_noising": "mlp", "dud_noising_answer": "mlp", "dud_noising_gradient": "mlp",
    "dud": "mlp", "dud_answer": "mlp", "dud_gradient": "mlp", "flue": "transition", "icr": "icr", "saplma": "saplma",
    "sep": "sep", "linear_probe": "linear", "question_only": "linear", "llm_check": "signed_column",
    "fused": "fused", "flue_tuned": "transition",
}  # fmt: skip


def make_run(
    path, methods, count=80, signal=2.0, seed=0, layers=6, width=8, dataset="made_up", wrong=None, limits=None
):
    """Wrong answers are shifted by `signal`: in every plain score but `length`, and in a few features of the rest.

    In DUD's profile, those are the MLPs of the last two layers.
    """
    rng = np.random.default_rng(seed)
    wrong = rng.random(count) < 0.5 if wrong is None else np.asarray(wrong)
    prepared = {"noise_ratio": 1.0, "layers": [layers - 2, layers - 1], "sweep_sizes": [1, 2]}
    prepared["similarity"] = (1 - np.abs(np.subtract.outer(range(layers), range(layers))) / layers).tolist()
    stored = {
        name: MethodConfig(
            name, name, {}, TRAINED.get(name, "linear"), prepared, name in ("p_true", "verbalized")
        ).to_json()
        for name in methods
    }
    if "fused" in stored:  # it stores nothing of its own
        stored["fused"]["prepared"], methods = None, [name for name in methods if name != "fused"]
    manifest = {"model": {"name": "made/up", "fingerprint": "0", "n_layers": layers}, "data": {"name": dataset}}
    manifest["created"] = "2026-01-01"
    folder = Folder(path)
    with folder.editing(lambda: manifest | {"settings": {"seed": 0}, "shots": [], "label": None, "methods": stored}):
        pass
    answers, results = [], []
    for index, is_wrong in enumerate(wrong):
        question = MARKUP if index == 0 else f"{dataset} question {index}?"
        example = Example(f"q{index}", question, None, ["right answer"], f"{dataset}{index // 2}", dataset=dataset)
        example = replace(example, label_rule="rouge_l")
        # Every third right answer is right by ROUGE-L, and not by exact match.
        tokens = ["wrong", " <b>one"] if is_wrong else ["right", " answer", *[" indeed"] * (index % 3 == 0)]
        by_token = {"log_probs": -rng.random(len(tokens)), "entropy": rng.random(len(tokens)), "tokens": tokens}
        answers.append(example_to_row(example) | by_token | {"position": index, "answer": "".join(tokens)})
        for rank, name in enumerate(methods):
            if index < (limits or {}).get(name, len(wrong)):
                shift = signal * is_wrong * (name != "length")
                row = {"id": example.id, "method": name, "seconds": 1.0 + rank, "final": True}
                results.append(row | _signals(name, rng, shift, by_token["entropy"], layers, width))
    folder.add_answers(answers)
    folder.add_results(results)
    return open_run(path)


def _signals(name, rng, shift, entropy, layers, width):
    def normal(*shape):
        return rng.standard_normal(shape, dtype=np.float32)

    count, found = len(entropy), {}
    arrays = {"tokens": entropy.astype(np.float32) + 0.1 * normal(count)}
    if name.startswith("flue"):
        arrays |= {
            "by_size": normal(count, 2) + np.float32([0, shift]),
            "by_sample": normal(count, 3) + np.float32(shift),
            "measures": np.full((count, 4), arrays["tokens"][:, None]),
        }
    if name not in TRAINED:
        score = rng.normal() + shift
        return {"score": 1 / (1 + np.exp(1 - score)) if name in ("p_true", "verbalized") else score, "arrays": arrays}
    shape = {"mlp": [2 * layers], "icr": [layers], "saplma": [width], "signed_column": [2, layers]}
    shape |= {"transition": [3, 4], "linear": [min(8, layers), width], "sep": [min(8, layers), width]}
    features = normal(*shape[TRAINED[name]])
    features[..., -2:] += shift
    if name == "flue":
        features = features[:count]
    if name.startswith("dud"):
        arrays["log_effects"] = features.reshape(2, layers)
    if name == "dud":
        arrays["token_features"] = features + normal(count, len(features))
    if name == "sep":  # its target follows its own features, and so the labels only through them
        found["notes"] = json.dumps({"target": float(np.exp(features[0, -2:].mean().clip(-1, 2)))})
    return found | {"arrays": arrays | {"features": features}}
