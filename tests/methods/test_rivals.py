"""The later baselines, against their definitions on Hugging Face's own attention and states."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechuq
from mechuq.engine import attention
from mechuq.labels import CrossEncoder
from mechuq.model.prompts import Prompter
from tests import tiny

EXAMPLES = [mechuq.Example("a", "Who?", "Ada did."), mechuq.Example("b", "Why?", response="A")]


@pytest.fixture(scope="module", params=["llama", "gemma2", "gpt2"])
def seen(request, model_of, tmp_path_factory):
    """A run, and for each answer the length of its prompt and what Hugging Face gives. GPT-2 takes the slow path."""
    model, helper = model_of(request.param), tiny.save_helper(tmp_path_factory.mktemp("helper"), "score")
    methods = ["rauq", "lookback_lens", "lap_eigvals", "harp", "least_likely_token", "cocoa", "ln_entropy"]
    options = {"shots": 0, "decoding": mechuq.Decoding(5), "settings": {"cocoa": {"similarity_model": helper}}}
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(attention, "_CPU_SCORES", 2**10)  # so that queries come a few at a time
        patches.setattr(model, "fast", request.param != "gpt2")
        run = mechuq.run(model, EXAMPLES, tmp_path_factory.mktemp("run"), methods, **options)
    outputs, source = [], tiny.hf_model(request.param).requires_grad_(False)
    for row in run.answers.itertuples():
        prompt = Prompter(model.text).prompt(EXAMPLES[row.position]).ids
        ids = torch.cat([prompt, torch.tensor(row.answer_ids)])
        output = source(ids[None], output_attentions=True, output_hidden_states=True)
        log_probs = output.logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(row.answer_ids)), row.answer_ids]
        outputs.append((len(prompt), log_probs, torch.cat(output.attentions), output.hidden_states[-1][0]))
    return run, outputs, source, helper


def test_rauq_and_the_least_likely_token(seen):
    run, outputs, *_ = seen
    for row, (start, log_probs, patterns, _) in enumerate(outputs):
        by_layer = []
        for layer in patterns[1:4]:
            own = layer.diagonal(0, 1, 2)[:, start:-1]
            confidence = [log_probs[0].exp()]
            for log_prob, weight in zip(log_probs[1:], own[own.sum(1).argmax()], strict=True):
                confidence.append(0.2 * log_prob.exp() + 0.8 * weight * confidence[-1])
            by_layer.append(1 - np.log(confidence).mean())
        assert run.table["rauq"][row] == pytest.approx(max(by_layer), abs=1e-3)
        assert run.table["least_likely_token"][row] == pytest.approx(-log_probs.min().item(), abs=1e-3)


def test_lookback_ratios(seen):
    run, outputs, *_ = seen
    for row, (start, _, patterns, _) in enumerate(outputs):
        ratios = []
        for query in range(start - 1, patterns.shape[-1] - 1):
            old, new = (
                patterns[:, :, query, keys].mean(-1) for keys in (slice(start - 1), slice(start - 1, query + 1))
            )
            ratios.append(old / (old + new))
        np.testing.assert_allclose(run.features("lookback_lens")[row], torch.stack(ratios).mean(0).flatten(), atol=1e-3)


def test_the_eigenvalues_are_those_of_the_laplacian(seen):
    run, outputs, *_ = seen
    for row, (_, _, patterns, _) in enumerate(outputs):
        degrees = patterns.sum(-2) / torch.ones_like(patterns).tril().sum(-2)
        values = torch.linalg.eigvals((degrees.diag_embed() - patterns).mT).real.topk(10).values
        np.testing.assert_allclose(run.features("lap_eigvals")[row], values.flatten(), atol=1e-4)


def test_harp_projects_on_the_smallest_singular_directions(seen):
    run, outputs, source, _ = seen
    directions = torch.linalg.svd(source.lm_head.weight.double()).Vh[[-1, -2]].float()
    for row, (start, *_, states) in enumerate(outputs):
        found = torch.tensor(run.arrays("harp", "features")[row])
        assert_close(found.abs(), (states[start:] @ directions.T).abs(), atol=1e-3, rtol=0)


def test_cocoa_weighs_the_surprisal_by_dissimilarity(seen):
    run, outputs, _, helper = seen
    answer, samples = run.table["answer"][0], run.results("ln_entropy")["samples"][0]
    pairs = [(answer, sample) for sample in samples]
    both_ways = CrossEncoder(helper).similarity([*pairs, *(pair[::-1] for pair in pairs)])
    assert run.table["cocoa"][0] == pytest.approx(-outputs[0][1].sum().item() * (1 - both_ways.mean()), rel=1e-3)
