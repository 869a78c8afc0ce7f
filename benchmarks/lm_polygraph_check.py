"""mechuq's baselines against lm-polygraph's estimators, on the same answers, samples and helper-model outputs.

It needs `pip install lm-polygraph`, and is no part of CI. Where the two define a score differently, the known
conversion is applied. P(True), the verbalised score and weighted semantic entropy are other quantities there, and
MC dropout is not implemented, so those are left out.
"""

import sys
import tempfile
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
import typer
from lm_polygraph import estimators
from lm_polygraph.stat_calculators import SemanticClassesCalculator
from lm_polygraph.ue_metrics import PredictionRejectionArea
from transformers import AutoModelForCausalLM

import mechuq
from benchmarks.timing import SMALL
from mechuq.evaluation.metrics import prr
from mechuq.labels import NLI_MODEL, SIMILARITY_MODEL, CrossEncoder

PLAIN = [
    "perplexity",
    "sequence_probability",
    "token_entropy",
    "ln_entropy",
    "semantic_entropy_discrete",
    "sar",
    "eigenscore",
    "rauq",
    "cocoa",
]


def their_scores(case, source, nli, similar):
    """lm-polygraph's values. Probabilities, attention and states come from Hugging Face, and not from mechuq."""
    question, prompt, texts = case.example.question, case.prompt.ids, [sample.text for sample in case.samples]
    middle = case.model.n_layers // 2

    def read(ids):
        output = source(torch.cat([prompt, ids])[None], output_attentions=True, output_hidden_states=True)
        tokens = torch.distributions.Categorical(logits=output.logits[0, len(prompt) - 1 : -1])
        return SimpleNamespace(log_probs=tokens.log_prob(ids).numpy(), entropy=tokens.entropy().numpy(), **output)

    answer, samples = read(case.answer.ids), [read(sample.ids) for sample in case.samples]
    relations = nli.relations([(f"{question} {a}", f"{question} {b}") for a in texts for b in texts])
    entails = np.reshape(relations, (len(texts), -1)) == "entailment"
    entails |= np.equal.outer(texts, texts)
    classes = SemanticClassesCalculator()(
        {"semantic_matrix_classes": entails[None].astype(int), "entailment_id": 1, "sample_texts": [texts]},
        [question],
        None,
    )

    def without_each_token(sample):
        ids = sample.ids.tolist()
        rest = [case.model.text.decode(ids[:index] + ids[index + 1 :]).strip() for index in range(len(ids))]
        return similar.similarity([(f"{question} {sample.text}", f"{question} {text}") for text in rest])

    between = np.zeros((5, 5))
    for i, j in combinations(range(5), 2):
        between[i, j] = between[j, i] = similar.similarity([(f"{question} {texts[i]}", f"{question} {texts[j]}")])[0]
    # As its calculators give them: row j has the attention of the step that generated token j, on the tokens before.
    patterns, count = torch.cat(answer.attentions).flatten(0, 1).numpy(), len(case.answer.ids)
    by_step = patterns[:, -count - 1 : -1, -count:]
    to_samples = [similar.similarity([(case.answer.text, text), (text, case.answer.text)]).mean() for text in texts]
    stats = classes | {
        "attention_all": [by_step],
        "greedy_sentence_similarity": [np.array(to_samples)],
        "greedy_log_likelihoods": [answer.log_probs],
        "greedy_tokens": [case.answer.ids],
        "entropy": [answer.entropy],
        "forwardpass_attention_weights": [torch.cat(answer.attentions).numpy()],
        "sample_texts": [texts],
        "sample_tokens": [[sample.ids for sample in case.samples]],
        "sample_log_probs": [[sample.log_probs.sum() for sample in samples]],
        "sample_log_likelihoods": [[sample.log_probs for sample in samples[:5]]],
        "sample_token_similarity": [[without_each_token(sample) for sample in case.samples[:5]]],
        "sample_sentence_similarity": [between],
        "sample_embeddings": [[sample.hidden_states[middle][0, -1].double().numpy() for sample in samples]],
    }
    heads, length = answer.attentions[0].shape[1:3]
    token_rows = {"sample_embeddings": [answer.hidden_states[middle + 1][0].double().numpy()]}
    return {
        "perplexity": np.exp(estimators.Perplexity()(stats)),
        "sequence_probability": estimators.MaximumSequenceProbability()(stats),
        "token_entropy": estimators.MeanTokenEntropy()(stats),
        "ln_entropy": estimators.MonteCarloNormalizedSequenceEntropy()(stats),
        "semantic_entropy_discrete": estimators.SemanticEntropy(class_probability_estimation="frequency")(stats),
        "sar": estimators.SAR()(stats),
        "eigenscore": estimators.EigenScore()(stats),
        "rauq": estimators.RAUQ(n_layers=case.model.n_layers, n_heads=heads)(stats),
        "cocoa": estimators.CocoaMSP()(stats),
        "llm_check attention": estimators.AttentionScore(layer=middle)(stats) * heads / length,
        "llm_check hidden": estimators.EigenScore()(token_rows),
    }


def main(name: str = SMALL, limit: int = 5):
    source = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    nli, similar, theirs = CrossEncoder(NLI_MODEL, "cpu"), CrossEncoder(SIMILARITY_MODEL, "cpu"), {}

    @mechuq.method
    def lm_polygraph(case):
        if not all(len(answer.ids) for answer in [case.answer, *case.samples]):
            raise mechuq.NoScore("lm-polygraph leaves empty answers out.")
        theirs[case.example.id] = {key: value[0] for key, value in their_scores(case, source, nli, similar).items()}
        return 0.0

    with tempfile.TemporaryDirectory() as folder:
        model, methods = mechuq.load(name, "cpu"), [*PLAIN, "llm_check", lm_polygraph]
        run = mechuq.run(model, "demo", folder, methods, limit=limit, shots=1, decoding=mechuq.Decoding(8))
        ours = run.table.set_index("id")[PLAIN]
        ours[["llm_check attention", "llm_check hidden"]] = run.features("llm_check")[:, :, run.n_layers // 2]
    if not theirs:
        sys.exit(run.summary())
    differences = (ours - pd.DataFrame(theirs).T).abs().max()

    rng = np.random.default_rng(0)
    right, score, area = rng.integers(2, size=200), rng.random(200), PredictionRejectionArea()
    differences["prr"] = abs(
        prr(1 - right, score) - (area(score, right) - right.mean()) / (area(-right, right) - right.mean())
    )
    print(
        f"The largest difference over {len(theirs)} answers of {name}:\n{differences.map('{:.0e}'.format).to_string()}"
    )
    sys.exit(int(not (differences < 1e-2).all()))


if __name__ == "__main__":
    typer.run(main)
