"""Factcheck-Bench, whose answers have no passage: what `check` falls back to there, beside the detector and length."""

import numpy as np
import pandas as pd
import typer
from tqdm import tqdm

import mechuq
from mechuq.engine.projection import fixed_weights
from mechuq.evaluation.span_metrics import Labelled, Prediction, span_metrics
from mechuq.grounding import Source, contrast, token_features
from mechuq.grounding.prompts import response_ids
from training.results import save


def predictions(checker, example):
    model, source = checker.model, Source("", example.question)
    ids = response_ids(model, example.response)
    [found], tokens = contrast(model, source, [ids], checker.trained.layers), model.text.pieces(ids.tolist())
    answer, surprisal = Labelled(example.response, tokens, example.spans, example.group), -found.likelihoods[:, 0]
    means, lengths = np.array([(surprisal[span].mean(), len(surprisal[span])) for span in answer.sentences]).T
    return answer, {
        "likelihood": Prediction(surprisal.mean(), means, surprisal, np.inf),
        "length": Prediction(len(tokens), lengths, np.zeros(len(tokens)), np.inf),
        "the detector": Prediction(*checker.trained.scorer.marks(token_features(source, tokens, found))),
    }


def main(data: str):
    checker = mechuq.Checker(dtype="bfloat16")
    with fixed_weights():
        answers, found = zip(*(predictions(checker, one) for one in tqdm(mechuq.read_examples(data))), strict=True)
    table = pd.DataFrame({"method": name, **span_metrics(answers, [own[name] for own in found])} for name in found[0])
    save(table := table.filter(regex="method|response|sentence"), "factcheck")
    print(table.round(2).to_string())


if __name__ == "__main__":
    typer.run(main)
