"""The probabilities of a multiple-choice question's options."""

import re

import torch

from mechuq.data.example import option_letter
from mechuq.engine.cache import common_length
from mechuq.engine.case import Case
from mechuq.model.tasks import task_name


@torch.no_grad()
def choice_probs(case: Case) -> list[float] | None:
    """The chance of each option's letter as the answer, out of all the letters.

    None where the letter is not what comes next: the model reasons first, or a templated prompt has no letters.
    """
    example, prompter, model = case.example, case.session.prompter, case.model
    if not example.choices or task_name(example) != "choice" or prompter.reasons_first(example):
        return None
    letters = [option_letter(index) for index in range(len(example.choices))]
    if example.templated and not all(re.search(rf"\b{letter}[.):]", example.question) for letter in letters):
        return None
    start, log_probs = case.prefill, []
    next_token = model.readout(start.state)[0, 0].log_softmax(-1)
    for prompt, letter in (prompter.answered(example, letter) for letter in letters):
        if len(letter.ids) == 1 and torch.equal(prompt.ids, start.ids):
            log_probs.append(next_token[int(letter.ids)])
        else:
            past = start.past.first(common_length(start.ids, prompt.ids[:-1]))
            states = model.states(torch.cat([prompt.ids, letter.ids[:-1]]), past=past, last=len(letter.ids))
            log_probs.append(model.log_probs(states, letter.ids).sum())
    return torch.stack(log_probs).softmax(-1).tolist()
