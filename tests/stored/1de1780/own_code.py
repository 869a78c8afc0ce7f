"""The user's method and hook with which the run beside this file was made."""

import torch

SCALE = 2.0
DIRECTION = torch.linspace(-1, 1, 32)


def doubt(case):
    return SCALE * len(case.answer.ids) + len(case.example.question)


def steer(resid, hook):
    return resid + DIRECTION


HOOKS = [("blocks.1.hook_resid_pre", steer)]
