"""A detector like the shipped one, trained by the same code on a tiny random NLI model and made-up answers."""

import string

import torch
import transformers

from mechuq.detector import checking
from mechuq.detector.entailment import Entailer
from mechuq.methods.source import Source
from training import folds, readings, ship
from training.sets import Item, Response


def save_nli(folder, seed=0):
    """Its tokens are single characters, and its relative positions run out within a sentence or two."""
    characters = string.ascii_lowercase + string.digits + string.punctuation
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *(f"##{one}" for one in characters)]
    transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}).save_pretrained(folder)
    config = transformers.DebertaV2Config(
        **{"hidden_size": 8, "pooler_hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2},
        **{"relative_attention": True, "position_buckets": 16, "max_position_embeddings": 64, "share_att_key": True},
        **{"pos_att_type": ["p2c", "c2p"], "position_biased_input": False, "norm_rel_ebd": "layer_norm"},
        vocab_size=len(pieces),
        num_hidden_layers=3,
        initializer_range=0.5,
        id2label={0: "contradiction", 1: "entailment", 2: "neutral"},
    )
    torch.manual_seed(seed)
    transformers.DebertaV2ForSequenceClassification(config).save_pretrained(folder)
    return str(folder)


def items():
    for number in range(10):
        said, invented, denied = f"Shop {number} sells bread daily.", "Wizards mix foggy jams.", "Bread costs 99."
        responses = [
            Response(said, []),
            Response(f"{said} {invented}", [(len(said) + 1, len(said) + len(invented))], [False]),
            Response(denied, [(0, len(denied) - 1)], [True]),
            Response("Sorry, I do not know.", []),
        ]
        source = Source(f"Daily, shop {number} sells bread. Bread costs {number}.")
        yield Item("Made up", "Made up", str(number), source, responses)


def train(folder):
    """The detector, its model and its training cases."""
    entailer = Entailer(name := save_nli(folder / "nli"))
    for item in items():
        readings.read(entailer, folder, item)
    cases = folds.load(list(items()), folder)
    return ship.trained(cases, entailer, name), entailer, cases


def stand_in(patches, folder, detector, entailer):
    detector.save(folder)
    patches.setattr(checking, "SHIPPED", folder)
    for name in ("Entailer", "kept_entailer"):
        patches.setattr(checking, name, lambda *given: entailer)
