"""`explain` against Hugging Face's hooks, and acting on what it finds."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import mechuq
from mechuq import MechuqError
from mechuq.data import lone_example
from mechuq.engine.case import Case
from mechuq.explaining import ablation
from mechuq.explaining.controls import Part, random_sets
from mechuq.explaining.target import choose_token, deciding_token
from mechuq.model.prompts import Prompter
from tests import tiny

QUESTION, CONTEXT, ANSWER = "Who wrote it?", "Ada <b>wrote</b> it. Bob read it.", "It is Ada"


def close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), torch.as_tensor(expected), atol=5e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def found(model_of):
    return mechuq.explain(model_of("llama"), QUESTION, CONTEXT, ANSWER)


class Oracle:
    def __init__(self, model, context=CONTEXT, deleted=()):
        prompter, example = Prompter(model.text), lone_example(QUESTION, context, ANSWER)
        self.inner, self.prompt, self.answer = tiny.hf_model(), prompter.prompt(example), prompter.answer(example).ids
        self.ids = self.prompt.ids[[at for at in range(len(self.prompt.ids)) if at not in deleted]]
        self.start = len(self.ids) - 1

    @torch.no_grad()
    def log_probs(self):
        logits = self.inner(torch.cat([self.ids, self.answer[:-1]])[None]).logits[0, self.start :]
        return logits.log_softmax(-1).gather(1, self.answer[:, None])[:, 0]

    def effect(self, module, positions, units=slice(None), before=False):
        def ablated(x):
            changed = x.clone()
            changed[0, positions, units] = x[0, 1 : self.start + 1, units].mean(0)
            return changed

        clean = self.log_probs()
        if before:
            handle = module.register_forward_pre_hook(lambda _, inputs: ablated(inputs[0]))
        else:
            handle = module.register_forward_hook(lambda _, inputs, output: ablated(output))
        with handle:
            return self.log_probs() - clean


def test_every_effect_equals_hugging_faces_hooks(model, found):
    oracle = Oracle(model)
    decoder, answering = oracle.inner.model, slice(oracle.start, None)
    close(found.log_probs, oracle.log_probs())
    close(found.heads[2, 1], oracle.effect(decoder.layers[2].self_attn.o_proj, answering, slice(8, 16), before=True))
    close(found.layers[1, 1, 3], oracle.effect(decoder.layers[3].mlp, answering))
    close(found.layers[0, 1, 1], oracle.effect(decoder.layers[1].mlp, list(oracle.prompt.question)))
    close(
        found.stretches[0].effects, Oracle(model, CONTEXT, found.stretches[0].positions).log_probs() - found.log_probs
    )
    close(found.without_context, Oracle(model, None).log_probs())
    close(found.lens[-1], found.log_probs)
    assert found.ids.tolist() == [*oracle.ids, *oracle.answer]
    close(found.cache(model)["pattern", 2][0, :, oracle.start : -1, :-1], found.attention[2])
    assert "Mine" in found.plot(0, title="Mine").to_json()
    words = ["".join(found.prompt[at] for at in one.positions).strip() for one in found.stretches]
    assert words[0] == "Ada" and words[-4:] == ["Who", "wrote", "it", "?"]


def test_the_story_is_tested_beside_as_many_random_parts(model, found):
    [trial] = [one for one in found.trials if (one.kind, one.role) == ("heads", "raise")]
    table = found.to_frame().query("kind == 'heads'").sort_values("effect")
    assert trial.parts == table["part"].head(5).tolist() and len(trial.random) == 10
    oracle = Oracle(model)
    hooks = [hook for part in found.parts["heads"] if part.name in trial.parts for hook in part.ablation.hooks()]
    states = model.plain_states(torch.cat([oracle.prompt.ids, oracle.answer[:-1]]), hooks)[:, oracle.start :]
    close(trial.change, (model.log_probs(states, oracle.answer)[0] - found.log_probs)[found.token].item())
    assert trial.holds == (trial.change < min(0, *trial.random)) and str(trial) in repr(found)


@pytest.mark.parametrize(
    ("count", "size", "enough_others"), [(6, 2, False), (9, 2, True), (9, 3, False), (15, 5, False)]
)
def test_the_random_sets_differ_even_among_few_parts(count, size, enough_others):
    parts = [Part("the same word", place, None) for place in range(count)]
    named = [parts[:size], parts[-size:]]
    sets = random_sets(parts, named, size, random.Random(0))
    assert [len(one) for one in sets] == [size] * 10
    assert len({frozenset(one) for one in sets + named}) == 12
    assert enough_others == all(part in parts[size:-size] for one in sets for part in one)


@pytest.mark.parametrize(
    ("question", "tokens", "expected"),
    [
        ("What is the capital of Australia?", "The| capital| of| Australia| is| Syd|ney|,| a| port", " Syd"),
        ("Who wrote Hamlet?", "Ham|let| was| penned| by| Mar|lowe", " Mar"),
        ("What is the capital of Australia?", "Syd|ney|.", "Syd"),
        ("How many keys has it?", "It| usually| has| 88| keys", " 88"),
        ("What colour is it?", "It| is| tur|quoise", " tur"),
        ("Why?", "!|?", "!"),
    ],
)
def test_the_default_token_is_where_the_choice_is_made(question, tokens, expected):
    tokens = tokens.split("|")
    log_probs = [-9 if one in (" port", " penned", " usually") else -1 if one == expected else -0.1 for one in tokens]
    assert tokens[deciding_token(tokens, log_probs, question)] == expected


def test_a_rival_is_met_where_it_first_differs(model, found):
    for rival in ("It is Bob", "Bob"):
        against = mechuq.explain(model, QUESTION, CONTEXT, ANSWER, rival=rival, token=None if " " in rival else "Ada")
        assert (against.tokens[against.token].strip(), against.rival.strip()) in [("A", "B"), ("A", "")]
    other = mechuq.explain(model, QUESTION, CONTEXT, "It is Bob")
    close(against.heads[..., against.token], (found.heads[..., against.token] - other.heads[..., against.token]))


@pytest.mark.parametrize(
    ("answer", "token", "rival", "before", "other"),
    [
        ("The capital is Zwolle.", "Zwolle", "The Hague", "The capital is", "T"),
        ("The capital is Zwolle.", None, "The Hague", "The capital is", "T"),
        ("The capital is Zwolle.", "Zwolle", "The capital is Emmen.", "The capital is", "E"),
        ("The capital is Zwolle.", None, "The country is Emmen.", "The", "cou"),
        ("The capital is Zwolle.", -3, "k", "The capital is Zwol", "k"),
        ("It is New York", "New York", "New Jersey", "It is New", "J"),
        ("It is New York", None, "Boston", "It is", "B"),
        ("The Zwin", None, "The Ems", "The", "E"),
        ("It is 北京", "北京", "Oslo", "It is", "O"),
    ],
)
def test_a_rival_takes_the_place_of_the_token_that_was_named(model, answer, token, rival, before, other):
    case = Case.alone(model, "Where?", answer=answer)
    tokens = model.text.pieces(case.answer.ids.tolist())
    at, found = choose_token(case, tokens, token, rival)
    assert ("".join(tokens[:at]).strip(), model.text.decode([found]).strip()) == (before, other)


def test_a_heads_effect_is_that_of_patch(model):
    found = mechuq.explain(model, QUESTION, answer="A")
    last = len(found.prompt) - 1
    [head] = [part for part in found.parts["heads"] if part.name == "2.1"]
    zeroed = replace(head.ablation, value=0.0)
    effect = ablation.Ablator(model, found.ids[:-1], found.ids[-1:]).effects([[zeroed]])[0, 0]
    metric = mechuq.metrics.log_probability(found.ids[-1].item())
    table = mechuq.patch(model, found.ids[:-1], None, metric, by=["head", "position"], ablate="zero").to_frame()
    close(effect.item(), table.query(f"layer == 2 and head == 1 and position == {last}")["effect"].item())
    assert abs(effect) > 0.01 and head.effect == found.heads[2, 1, 0]


def test_an_edit_of_the_prompts_last_token_holds_in_every_pass(model):
    def explained(position):
        with model.edited([mechuq.Edit.ablate("mlp_out", 1, positions=[position])]):
            return mechuq.explain(model, QUESTION, answer=ANSWER)

    from_the_end = explained(-1)
    close(from_the_end.heads, explained(len(from_the_end.prompt) - 1).heads)


def test_a_list_of_passages_is_one_context(model, found):
    listed = mechuq.explain(model, QUESTION, ["Ada wrote it.", {"text": "Bob read it."}], ANSWER)
    assert "Context: Ada wrote it.\nBob read it.\n" in "".join(listed.prompt)
    close(listed.without_context, found.without_context)


def test_passages_are_taken_out_of_a_chat_that_holds_them(model):
    def chat(passages):
        return [{"role": "user", "content": f"1. {passages[0]} 2. {passages[1]} Who?"}]

    found = mechuq.explain(model, chat(["Ada  wrote.", "Bob read."]), "Ada wrote.\nBob read.", "A")
    close(found.without_context, Case.alone(model, chat(["", ""]), answer="A").clean.log_probs)


@pytest.mark.parametrize("prepend_bos", [True, False])
def test_a_text_as_it_is_can_lose_its_last_word(tmp_path, prepend_bos):
    base = mechuq.load(tiny.save(tmp_path, template=None), "cpu")
    found = mechuq.explain(base, "What is the capital", answer=" of the", prepend_bos=prepend_bos)
    assert "".join(found.prompt) == "<s>" * prepend_bos + "What is the capital" and len(found.stretches) == 4
    assert repr("".join(found.prompt)) in repr(found)
    for stretch in found.stretches:
        kept = found.ids[[at for at in range(len(found.ids)) if at not in stretch.positions]]
        logits = tiny.hf_model()(kept[None]).logits[0, -3:-1].detach()
        close(stretch.effects, logits.log_softmax(-1).gather(1, kept[-2:, None])[:, 0] - found.log_probs)
    assert len(mechuq.explain(base, "What", answer=" is", prepend_bos=prepend_bos).stretches) == prepend_bos


def test_a_long_prompt_goes_by_sentences_and_a_long_answer_by_the_tokens_near_the_choice(model, monkeypatch):
    monkeypatch.setattr(ablation, "MOST_WORDS", 8)
    context = " ".join(f"Line {number} is here." for number in range(5))
    long = mechuq.explain(model, QUESTION, context, "x" * 40 + " Zed", token="Zed")
    assert sum(not one.is_word for one in long.stretches) == 3
    assert len(long.ids) == len(long.prompt) + 24
    assert len(long.tokens) == 24 and long.tokens[long.token].strip() == "Z"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"answer": ""}, "is empty"), ({"token": 99}, "no token 99"), ({"token": "Eve"}, "not in the answer"),
     ({"rival": ["Bob"]}, "`rival` one text"),
     ({"rival": ANSWER}, "does not differ"), ({"token": "is", "rival": "is Bob"}, "first at ' is', which was named")],
)  # fmt: skip
def test_bad_input_is_named(model, options, message):
    with pytest.raises(MechuqError, match=message):
        mechuq.explain(model, QUESTION, **{"answer": ANSWER} | options)


@pytest.mark.parametrize(("name", "is_fast"), [("llama", False), ("lfm2", True)])
def test_direct_effects_and_attention_lie_beside_the_total_effects(model_of, monkeypatch, name, is_fast):
    monkeypatch.setattr(model := model_of(name), "fast", is_fast)
    why = mechuq.explain(model, "Who?", answer="a Ada", rival="a Bob")
    first, inner, layers = len(why.prompt), tiny.hf_model(name), model.layers_with("z")
    patterns = torch.cat(inner(why.ids[None, :-1], output_attentions=True).attentions)
    close(why.attention[layers], patterns[:, :, first - 1 :].detach())
    assert why.attention.isnan().any(3).equal(why.heads.isnan()) and why.direct_heads.isnan().equal(why.heads.isnan())
    for at, own in enumerate(why.tokens):
        metric = mechuq.metrics.logit_difference(own, why.rival) if at == why.token else why.ids[first + at]
        direct = mechuq.direct_effects(model, why.ids[: first + at], metric)
        close(why.direct_heads[layers, :, at], direct.heads[layers])
        close(why.direct_layers[..., at], torch.stack([direct.attention, direct.mlps]))
    head, mlp = (why.to_frame().query(f"part == '{part}'").iloc[0] for part in ("2.1", "3"))
    assert [*head[["layer", "head", "direct"]]] == [2, 1, why.direct_heads[2, 1, why.token]]
    assert [*mlp[["layer", "direct"]]] == [3, why.direct_layers[1, 3, why.token]]


def test_a_tuned_lens_reads_the_layers_in_place_of_the_logit_lens(model, model_of):
    lens = mechuq.TunedLens.fit(model, [tiny.random_ids(60)])
    why = mechuq.explain(model, "Who?", answer="a", lens=lens)
    states = torch.stack([why.cache(model)["resid_post", layer][0, -2:-1] for layer in range(tiny.N_LAYERS)], dim=1)
    tuned, plain = (model.readout(one).log_softmax(-1)[0, :, why.ids[-1]] for one in (lens.translate(states), states))
    close(why.lens[:, 0], tuned.detach())
    assert why.is_tuned and (tuned - plain).abs().max() > 0.1
    with pytest.raises(MechuqError, match="lens"):
        mechuq.explain(model_of("gpt2"), "Who?", answer="a", lens=lens)


def test_generating_under_an_ablation_equals_the_lens_own(model, found):
    edits, decoding = found.ablation("MLPs", "lower") + found.ablation(), mechuq.Decoding(6, multiline=True)
    prompt = Prompter(model.text).prompt(lone_example(QUESTION)).ids[None]
    for _ in range(6):
        logits = model.lens.run_with_hooks(prompt, fwd_hooks=[hook for edit in edits for hook in edit.hooks()])
        prompt = torch.cat([prompt, logits[:, -1:].argmax(-1)], dim=1)
    answer = mechuq.generate(model, QUESTION, edits=edits, decoding=decoding)
    assert answer == model.text.decode(prompt[0, -6:].tolist()).strip()
    assert answer != mechuq.generate(model, QUESTION, decoding=decoding)


@pytest.mark.filterwarnings("ignore:linear_probe is not clearly")
def test_a_probes_direction_steers_a_run_that_is_set_beside_the_clean_one(model, tmp_path):
    rows = [{"question": f"Who is {n}?", "response": ["Ada", "Bob"][n % 2], "correct": n % 2 == 0} for n in range(20)]
    given = mechuq.run(
        model,
        rows,
        tmp_path / "given",
        ["linear_probe", "head_ablation"],
        shots=0,
        settings={"linear_probe": {"layers": [2]}, "head_ablation": {"tokens": 1}},
    )
    detector = mechuq.Detector.fit(given, "linear_probe")
    edit, probe = detector.steering(-2.0), detector.scorer.probe
    moved = given.features("linear_probe") + (edit.strength * edit.value).numpy()
    np.testing.assert_allclose(
        probe.decision_function(moved), probe.decision_function(given.features("linear_probe")) - 2, atol=1e-3
    )
    assert mechuq.evaluation.telling_heads(given, resamples=50)["exact"].all()

    asked = [{"question": row["question"], "answer": "Ada"} for row in rows]
    options = {"shots": 0, "decoding": mechuq.Decoding(3)}
    clean = mechuq.run(model, asked, tmp_path / "clean", ["length"], **options)
    steered = mechuq.run(model, asked[:15], tmp_path / "steered", ["length"], edits=[detector.steering(-30)], **options)
    summary, answers = mechuq.evaluation.changes(clean, steered, resamples=50)
    differs = clean.table["answer"][:15] != steered.table["answer"]
    assert len(answers) == differs.sum() > 0 and summary.loc["answer changed", "edited"] == differs.mean()
    gap = (steered.table["confidence"] - clean.table["confidence"][:15]).mean()
    assert summary.loc["confidence", "low"] < gap == pytest.approx(summary.loc["confidence", "difference"])


def test_a_tools_result_is_explained_and_the_template_is_not(model):
    turns = [("user", "Where?"), ("assistant", "Wait."), ("tool", "In Rome.")]
    found = mechuq.explain(
        model, [{"role": role, "content": text} for role, text in turns], answer="It is **Rome**", rival="Oslo"
    )
    words = ["".join(found.prompt[at] for at in one.positions).strip() for one in found.stretches]
    assert words == ["Where", "?", "Wait", ".", "In", "Rome", "."] and found.without_context is not None
    assert (found.tokens[found.token], found.rival) == ("R", "O")
    assert all(len(trial.parts) > 1 and trial.kind != "words" for trial in found.trials)


def test_an_answer_that_only_repeats_the_question_is_decided_by_a_name():
    tokens = ["The", " capital", " of", " Italy", " is", " Milan", "."]
    log_probs = [-3.0, -0.1, -0.1, -0.1, -0.1, -1.0, -0.1]
    assert tokens[deciding_token(tokens, log_probs, "Is the capital of Italy Milan or Rome?")] == " Milan"
