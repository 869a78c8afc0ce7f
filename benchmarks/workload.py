"""One answer to trace, in the shape of a three-shot SQuAD example whose shots are already cached."""

from functools import cached_property

import torch

import mechuq
from mechuq import hooks
from mechuq.dud import trace_ids
from mechuq.dud.tracer import CLEAN_SITES, clean_pass
from mechuq.engine import PrefixCache, prefill, read
from mechuq.model.prompts import Prompt

SHARED, NOISED, ANSWER = 415, 125, 6
TRACERS = {"dud": {}, "dud_answer": {"restore": "answer"}, "dud_gradient": {"method": "gradient"}}


class Workload:
    def __init__(self, model, shared=SHARED, noised=NOISED, answer=ANSWER):
        generator = torch.Generator().manual_seed(0)
        self.model, self.shared, self.passes = model, shared, 2 * model.n_layers + 2
        self.ids = torch.randint(100, model.lens.cfg.d_vocab, (shared + noised + answer,), generator=generator)
        self.prompt, self.answer = self.ids[:-answer], self.ids[-answer:]
        self.batch = self.ids[None, :-1].to(model.device)
        self.noise = mechuq.Noise().draw(model, torch.arange(shared + noised) >= shared)[0]
        self.prefix, self.first_layer = PrefixCache(model), {}
        self.prefix.past(self.ids[:shared])
        model.states(self.batch, hooks.record(self.first_layer, [0]))

    @cached_property
    def generation(self):
        """What a run has in hand once it has the answer."""
        sites = [site for site in CLEAN_SITES["gradient"] if self.model.has_site(site)]
        prompt = Prompt(self.prompt, question=range(self.shared, len(self.prompt)))
        [start] = prefill(self.model, [prompt], self.prefix.past(self.ids[: self.shared]), sites)
        return start, read(self.model, [start], [self.answer])[0]

    def plain_pass(self):
        """One of the plain loop's 2L + 2 equal passes."""
        restoring = hooks.noise(self.noise) + hooks.restore(self.first_layer, 0, "mlp_out")
        self.model.lens.run_with_hooks(self.batch, fwd_hooks=restoring)

    def in_a_run(self, **options):
        return self.alone(clean=clean_pass(self.model, *self.generation), **options)

    def alone(self, **options):
        return trace_ids(self.model, self.prompt, self.answer, self.noise, prefix=self.prefix, **options)

    def log_probs(self, logits):
        """Those of the answer's tokens, [batch, token]."""
        every = logits[:, -len(self.answer) :].float().log_softmax(-1)
        return every[:, range(len(self.answer)), self.answer].cpu()
