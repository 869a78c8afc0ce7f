import copy
import json
import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import mechuq
from mechuq import Circuit, Edit, Marked, MechuqError, Noise, metrics
from mechuq.engine import memory
from mechuq.patching import edges
from mechuq.patching.circuits import MIB_SHARES
from tests import tiny

# Of two lengths. The first pair shares its first tokens, and the second none.
CLEAN = [tiny.random_ids(8), tiny.random_ids(5, seed=1)]
CORRUPT = [torch.cat([CLEAN[0][:3], tiny.random_ids(2, seed=2), CLEAN[0][5:]]), tiny.random_ids(5, seed=3)]
METRIC = metrics.logit_difference(5, 6)
SMALL = {"num_hidden_layers": 2}
lens_4 = pytest.mark.skipif(tiny.LENS_3, reason="TransformerLens 3 has no edge attribution")


def difference(logits):
    return logits[0, -1, 5] - logits[0, -1, 6]


def wrapped(inner):
    return mechuq.Model(inner, tiny.tokenizer())


@pytest.fixture(scope="module")
def found(model_of):
    return mechuq.circuit(model_of("llama"), CLEAN, CORRUPT, METRIC, steps=2)


class ByHand:
    """A Hugging Face model in which each receiver reads `read(name, stream, outputs of the senders that it sees)`."""

    def __init__(self, family):
        self.model = tiny.hf_model(family, **SMALL, **({"num_key_value_heads": 2} if family == "cohere" else {}))
        self.model.requires_grad_(False)
        self.family, self.multiplier = family, getattr(self.model.config, "residual_multiplier", 1)

    def embed(self, ids):
        return self.model(ids[None], output_hidden_states=True).hidden_states[0][0]

    def __call__(self, embedded, read=lambda name, stream, outputs: stream):
        body, outputs = self.model.model, {"embed": embedded}
        positions = torch.arange(len(embedded))[None]
        angles = body.rotary_emb(embedded[None], positions)
        for index, layer in enumerate(body.layers):
            mask = positions > positions.T
            if window := getattr(layer.self_attn, "sliding_window", None):
                mask |= positions.T - positions >= window
            before, (norm, after_heads, mlp_norm, after_mlp) = dict(outputs), self.norms(layer)

            def reading(name, seen):
                return read(name, sum(seen.values()), seen)

            def by_head(
                module, inputs, output, site, norm=norm, index=index, before=before, size=layer.self_attn.head_dim
            ):
                own = [norm(reading(f"{index}.{h} {site}", before)) for h in range(output.shape[-1] // size)]
                return torch.cat([module.forward(x).split(size, -1)[h] for h, x in enumerate(own)], -1)[None]

            attention, mixed = layer.self_attn, []
            handles = [
                getattr(attention, f"{site}_proj").register_forward_hook(lambda *x, site=site: by_head(*x, site))
                for site in "qkv"
            ]
            handles.append(attention.o_proj.register_forward_pre_hook(lambda _, x, to=mixed: to.append(x[0][0])))
            whole = attention(embedded[None], position_embeddings=angles, attention_mask=-1e9 * mask[None, None])[0][0]
            for handle in handles:
                handle.remove()
            size, factor = attention.head_dim, self.multiplier * after_heads(whole) / whole
            for head, (z, weight) in enumerate(
                zip(mixed[0].split(size, -1), attention.o_proj.weight.split(size, -1), strict=True)
            ):
                outputs[f"{index}.{head}"] = z @ weight.T * factor
            stream = reading(f"MLP {index}", before if self.family == "cohere" else dict(outputs))
            outputs[f"MLP {index}"] = self.multiplier * after_mlp(layer.mlp(mlp_norm(stream[None]))[0])
        logits = self.model.lm_head(body.norm(read("logits", sum(outputs.values()), outputs)))
        config = self.model.config
        logits = logits * getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)
        return difference((cap * torch.tanh(logits / cap) if cap else logits)[None]), outputs

    def norms(self, layer):
        """Before and after attention, and then the MLP."""
        pre, post = "input_layernorm", "post_attention_layernorm"
        names = {
            "gemma2": (pre, post, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
            "olmo2": ("", post, "", "post_feedforward_layernorm"),
            "cohere": (pre, "", pre, ""),
        }.get(self.family, (pre, "", post, ""))
        return [getattr(layer, name, lambda x: x) for name in names]

    def scores(self, clean, corrupt, steps):
        start, end, sums = self.embed(corrupt), self.embed(clean), Counter()
        (value, ours), theirs = self(end), self(start)[1]
        assert value.item() == pytest.approx(difference(self.model(clean[None]).logits).item(), abs=1e-4)
        for step in range(steps):
            nudges = {}

            def read(name, stream, outputs, nudges=nudges):
                nudges[name] = [*outputs], torch.zeros_like(stream, requires_grad=True)
                return stream + nudges[name][1]

            self(start + step / steps * (end - start), read)[0].backward()
            for receiver, (senders, nudge) in nudges.items():
                sums.update({(x, receiver): ((ours[x] - theirs[x]) * nudge.grad).sum().item() / steps for x in senders})
        return sums

    def under(self, kept, clean, corrupt):
        theirs = self(self.embed(corrupt))[1]

        def read(name, stream, outputs):
            return sum(own if (sender, name) in kept else theirs[sender] for sender, own in outputs.items())

        return self(self.embed(clean), read)[0].item()


def named(table):
    return [*zip(table["sender"], table["receiver"], strict=True)]


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "olmo2", "granite", "mixtral", *["cohere"] * (not tiny.LENS_3)])
def test_scores_and_faithfulness_are_those_of_a_model_wired_by_hand(family):
    plain = ByHand(family)
    found = mechuq.circuit(wrapped(ByHand(family).model), CLEAN, CORRUPT, METRIC, steps=2)
    each, table = [plain.scores(*pair, 2) for pair in zip(CLEAN, CORRUPT, strict=True)], found.to_frame()
    assert sorted(named(table)) == sorted(each[0])
    expected = np.mean([[own[edge] for edge in named(table)] for own in each], axis=0)
    np.testing.assert_allclose(table["score"], expected, atol=1e-4 * abs(expected).max())

    empty, some, full = (
        sum(plain.under({*named(kept)}, *pair) for pair in zip(CLEAN, CORRUPT, strict=True))
        for kept in (table[:0], table.loc[table["score"].abs().nlargest(len(table) // 2).index], table)
    )
    assert found.faithfulness(0.5, random=0) == pytest.approx((some - empty) / (full - empty), rel=2e-3, abs=1e-3)


@lens_4
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_one_step_and_faithfulness_equal_transformer_lens(family):
    from transformer_lens.tools.analysis import attribution_patching as theirs

    def name(node):
        ends = {"embed": "embed", "logits": "logits", "mlp": f"MLP {node.layer}", "attn": f"{node.layer}.{node.head}"}
        return ends.get(site := node.kind.split("_")[0]) or f"{node.layer}.{node.head} {site}"

    model, clean, corrupt = wrapped(tiny.hf_model(family, **SMALL)), CLEAN[0][None], CORRUPT[0][None]
    config = theirs.EdgeAttributionConfig(granularity="edge")
    scores, sums = theirs.attribution_patch(model.lens, clean, corrupt, difference, config).edge_scores, Counter()
    for ends, score in scores.items():
        sums[*map(name, ends)] += score
    found = mechuq.circuit(model, clean, corrupt, METRIC, steps=1)
    table, best = found.to_frame(), {*named(found.top(0.3))}
    assert sorted(named(table)) == sorted(sums)
    np.testing.assert_allclose(table["score"], [sums[edge] for edge in named(table)], atol=1e-5, rtol=1e-3)
    kept = [ends for ends in scores if (*map(name, ends),) in best]
    expected = theirs.faithfulness(model.lens, clean, corrupt, difference, kept).recovered
    assert found.faithfulness(0.3, random=0) == pytest.approx(expected, abs=1e-3)


def test_the_embeddings_edges_add_up_to_the_whole_effect_with_enough_steps(model):
    noise = Noise(0.02, draws=2)
    table = mechuq.circuit(model, CLEAN[1], noise, metrics.log_probability(5), steps=40).to_frame()
    whole = mechuq.patch(model, CLEAN[1], noise, metrics.log_probability(5), layers=0)
    assert table.query("sender == 'embed'")["score"].sum() == pytest.approx(
        float(whole.clean - whole.corrupt), rel=0.03
    )


def test_the_slow_path_and_small_batches_change_nothing(model, found, monkeypatch):
    expected = found.faithfulness(0.3, random=1)
    for owner, name, value in [(model, "fast", False), (edges, "gradient_tokens", lambda model: 1)]:
        with monkeypatch.context() as patched:
            patched.setattr(owner, name, value)
            other = mechuq.circuit(model, CLEAN, CORRUPT, difference, steps=2)
            torch.testing.assert_close(other.scores, found.scores, equal_nan=True, atol=1e-4, rtol=1e-3)
            measured = other.faithfulness(0.3, random=1)
        assert [measured, *measured.random] == pytest.approx([expected, *expected.random], abs=1e-3)


@pytest.mark.skipif(not tiny.LENS_3, reason="TransformerLens 4 has no HookedTransformer")
@pytest.mark.parametrize("family", ["gemma2", "gpt_neox", "gpt2"])
def test_a_hooked_transformer_has_the_bridges_circuit(model_of, family):
    bridged, hooked = (
        mechuq.circuit(model_of(x), CLEAN, CORRUPT, METRIC, steps=2) for x in (family, f"{family}-hooked")
    )
    torch.testing.assert_close(hooked.scores, bridged.scores, equal_nan=True, atol=1e-3, rtol=1e-2)
    assert hooked.faithfulness(bridged.top(0.3), random=0) == pytest.approx(
        bridged.faithfulness(0.3, random=0), abs=1e-2
    )


def test_no_pass_grows_with_the_number_of_prompts(model, monkeypatch):
    sizes, forward = [], edges.forward
    monkeypatch.setattr(memory, "tokens_per_pass", lambda *_, **__: 20)
    monkeypatch.setattr(edges, "forward", lambda *x: sizes.append(sum(row.count for row in x[1])) or forward(*x))
    mechuq.circuit(model, [CLEAN[1]] * 6, [CORRUPT[1]] * 6, METRIC, steps=2).faithfulness(1, random=0)
    assert max(sizes) == 20


def test_the_curve_runs_from_the_corrupted_metric_to_the_clean_one(model, found):
    curve = found.curve(random=2)
    table = curve.to_frame()
    assert curve.full == pytest.approx(mechuq.measure(model, CLEAN, METRIC).mean().item(), abs=1e-4)
    assert curve.empty == pytest.approx(mechuq.measure(model, CORRUPT, METRIC).mean().item(), abs=1e-4)
    assert table["edges"].tolist() == [int(share * len(found.to_frame())) for share in MIB_SHARES]
    assert table["faithfulness"].iloc[[0, -1]].tolist() == [0, 1] and table["low"].iloc[-2] < table["high"].iloc[-2]
    assert replace(curve, shares=[0.1, 0.5, 1], points=[0.5, 1.25, 1]).cmd == pytest.approx(0.4 * 0.375 + 0.5 * 0.125)


def test_a_knockout_is_the_circuit_of_all_other_edges(found):
    best, table = found.top(7), found.to_frame()
    assert best["score"].abs().tolist() == table["score"].abs().nlargest(7).tolist() and len(found.top(1)) == 1
    without = found.faithfulness(7, knockout=True)
    assert without == pytest.approx(found.faithfulness(table.drop(best.index), random=0), abs=1e-5)
    assert (without.edges, len(without.random)) == (7, 3) and "7 edges; random" in repr(without)


def test_knocking_out_an_edge_is_patching_its_path(model, found):
    curve = found.curve([found.to_frame().query("sender == '1.2' and receiver == '3.1 k'")], knockout=True, random=0)
    path = mechuq.patch(
        model, CLEAN, CORRUPT, METRIC, by="head", layers=1, heads=2, to=("k", 3, 1), direction="corrupt"
    )
    assert (curve.points[0] - 1) * (curve.full - curve.empty) == pytest.approx(path.effects.item(), rel=1e-2)


def test_a_saved_circuit_is_tested_on_other_prompts(model, found, tmp_path):
    found.save(tmp_path / "c.safetensors")
    loaded = Circuit.load(tmp_path / "c.safetensors")
    pd.testing.assert_frame_equal(loaded.to_frame(), found.to_frame())
    assert loaded.cache(model, 1)["blocks.0.hook_resid_pre"].shape[1] == 5 and loaded.steps == 2
    with pytest.raises(MechuqError, match="has no model"):
        loaded.faithfulness(0.1)
    held_out = CLEAN[1].flip(0), CORRUPT[1].flip(0), metrics.kl()
    expected = mechuq.circuit(model, *held_out, steps=1).faithfulness(found.top(0.2), random=0)
    assert loaded.on(model, *held_out).faithfulness(0.2, random=0) == pytest.approx(expected, abs=1e-5)


def test_a_pickle_leaves_the_model_out_and_a_copy_shares_it(found):
    unpickled = pickle.loads(pickle.dumps(found))
    pd.testing.assert_frame_equal(unpickled.to_frame(), found.to_frame())
    assert unpickled.task is None and copy.copy(found).task is copy.deepcopy(found).task is found.task is not None
    assert copy.deepcopy(found).scores is not found.scores


def test_other_files_are_neither_read_nor_replaced(found, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for call in (found.save, Circuit.load):
        with pytest.raises(MechuqError, match="not a saved result"):
            call(tmp_path / "notes")
    safetensors.torch.save_file({}, tmp_path / "new", {"mechuq_circuit": json.dumps({"format_version": 2})})
    with pytest.raises(MechuqError, match="newer mechuq"):
        Circuit.load(tmp_path / "new")


def test_pairs_of_unequal_length_and_longer_answers(model):
    clean, corrupt = Marked("What is Peru? It", x="Peru"), Marked("What is Portugal? It", x="Portugal")
    metric = metrics.log_probability(" lies")
    curve = mechuq.circuit(model, clean, corrupt, metric, steps=1).curve([0.5], random=0)
    assert [curve.full, curve.empty] == pytest.approx(
        mechuq.measure(model, [clean, corrupt], metric).tolist(), abs=1e-3
    )


def test_an_ablated_head_sends_nothing(model):
    with model.edited([Edit.ablate("z", 1, heads=[2])]):
        found = mechuq.circuit(model, CLEAN, CORRUPT, METRIC, steps=1)
        assert found.curve([1], random=0).full == pytest.approx(
            mechuq.measure(model, CLEAN, METRIC).mean().item(), abs=1e-4
        )
    table = found.to_frame()
    assert not table.query("sender == '1.2' or receiver == '1.2 q'")["score"].any()
    assert table.query("sender == '1.1'")["score"].any()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("family", "adapted"), [("gpt2", ["c_attn"]), ("llama", ["k_proj", "o_proj"])])
def test_an_adapter_has_the_scores_of_its_merged_model(family, adapted):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=adapted, init_lora_weights=False)
    own, merged = (peft.get_peft_model(tiny.hf_model(family, **SMALL), config) for _ in range(2))
    found, expected = (
        mechuq.circuit(wrapped(x), CLEAN, CORRUPT, METRIC, steps=1) for x in (own, merged.merge_and_unload())
    )
    torch.testing.assert_close(found.scores, expected.scores, equal_nan=True, atol=1e-3, rtol=1e-3)


def test_bfloat16_is_measured_in_float32():
    narrow, wide = (wrapped(tiny.hf_model("gpt2", **SMALL).bfloat16().to(x)) for x in (torch.bfloat16, torch.float32))
    found, expected = (mechuq.circuit(model, CLEAN, CORRUPT, METRIC, steps=2) for model in (narrow, wide))
    assert found.to_frame()["score"].corr(expected.to_frame()["score"]) > 0.99
    assert found.faithfulness(expected.top(0.3), random=0) == pytest.approx(
        expected.faithfulness(0.3, random=0), abs=1e-3
    )


def test_what_cannot_be_right_is_refused(model, model_of, found):
    def circuit(corrupt=CORRUPT, metric=METRIC, model=model, **options):
        return mechuq.circuit(model, CLEAN, corrupt, metric, **{"steps": 1} | options)

    def steered():
        with model.edited([Edit.steer("resid_post", 1, torch.ones(model.d_model))]):
            circuit()

    calls = {
        "whole number": lambda: circuit(steps=0),
        "corrupted prompts, or a Noise": lambda: circuit(None),
        "not hooks": lambda: circuit([("blocks.1.hook_resid_pre", lambda x, hook: 2 * x)]),
        "metric's gradient": lambda: circuit(metric=lambda logits: difference(logits).item()),
        "what an edge carries": steered,
        "sum of heads and MLPs": lambda: circuit(model=model_of("deepseek_v3")),
        "whether clean or corrupted": lambda: found.on(model, CLEAN, CLEAN, METRIC).faithfulness(0.1, random=0),
        "a share up to 1": lambda: found.faithfulness(2.5),
        "no edge from 'MLP 3' to '0.0 q'": lambda: found.top(pd.DataFrame({"sender": ["MLP 3"], "receiver": "0.0 q"})),
        "those of a Graph": lambda: found.on(model_of("gpt2"), CLEAN, CORRUPT, METRIC).faithfulness(0.1),
        "no edge to draw": lambda: found.plot(0),
    }
    for message, call in calls.items():
        with pytest.raises(MechuqError, match=message):
            call()


def test_the_graph_draws_a_key_heads_edge_to_the_heads_that_share_it(found):
    edges = [("embed", "1.1 k"), ("1.2", "logits"), ("1.3", "MLP 2"), ("1.0", "3.0 v")]
    figure = found.plot(pd.DataFrame(edges, columns=["sender", "receiver"]), width="3.25in")
    boxes = {note.text: note for note in figure.layout.annotations}
    assert [*boxes] == ["embed", "1.0", "1.2", "1.3", "MLP 2", "3.kv0", "logits"] and figure.layout.width == 312
    ends = [round(line.x[-1]) for line in figure.data if "embed → 1.1 k" in (line.hovertext or "")]
    assert sorted(ends) == sorted(boxes[head].x for head in ("1.2", "1.3"))
