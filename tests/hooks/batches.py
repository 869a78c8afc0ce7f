"""Prompts of unequal length, and both ways to generate from them."""

import torch
from torch.nn.utils.rnn import pad_sequence

from tests import tiny

PROMPTS = [tiny.random_ids(9, seed=1), tiny.random_ids(5, seed=2)]
PAD, NEW = 1, 4


def padded(side):
    ids = pad_sequence(PROMPTS, batch_first=True, padding_value=PAD, padding_side=side)
    return ids, (ids != PAD).long()


def hugging_face_generate(model, ids, mask=None, **options):
    mask = torch.ones_like(ids) if mask is None else mask
    options |= {"max_new_tokens": NEW, "eos_token_id": None, "pad_token_id": PAD, "do_sample": False}
    return model.generate(ids, attention_mask=mask, **options)[:, -NEW:]


def generate(lens, how, hooks, ids, mask=None):
    """By the `bridge`, by the Hugging Face model `inside` it, or by that one `uncached`."""
    with lens.hooks(fwd_hooks=hooks):
        if how != "bridge":
            return hugging_face_generate(lens.original_model, ids, mask, use_cache=how == "inside")
        options = {} if mask is None else {"attention_mask": mask}
        return lens.generate(ids, NEW, stop_at_eos=False, do_sample=False, verbose=False, **options)[:, -NEW:]


WAYS = ["bridge", "inside", "uncached"]
