"""Quantised checkpoints on the CPU. Each skips without its library: bitsandbytes, torchao or optimum-quanto."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

import mechuq
from mechuq.dud import trace_ids
from mechuq.evaluation.heldout import Calibration
from mechuq.model.bridging import keep_four_bits_unpacked
from tests import tiny
from tests.model.test_adapters import IDS, save_adapter

SHAPE = {"hidden_size": 64, "intermediate_size": 128}


def quantisation(kind):
    if kind == "torchao":
        return transformers.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    if kind == "quanto":
        pytest.importorskip("optimum.quanto")
        return transformers.QuantoConfig("int8")
    pytest.importorskip("bitsandbytes")
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


def quantised(folder, kind, architecture="llama", seed=0):
    base = tiny.save(folder / "plain", architecture, seed=seed, **SHAPE)
    options = {"quantization_config": quantisation(kind), "device_map": "cpu", "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(base, **options)


def saved(folder, kind, architecture="llama", seed=0):
    quantised(folder, kind, architecture, seed).save_pretrained(folder / "quantised")
    tiny.tokenizer().save_pretrained(folder / "quantised")
    return folder / "quantised"


def logits_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", attn_implementation="eager")
    keep_four_bits_unpacked(model)
    return model(IDS[None]).logits.detach()


def assert_works(model, expected, out):
    with torch.no_grad():
        for model.fast in (False, True):
            assert model.is_fast == model.fast
            assert_close(model.readout(model.states(IDS)), expected, atol=1e-3, rtol=0)
    exact, plain = (trace_ids(model, IDS[:9], IDS[9:], method=method) for method in ("exact", "reference"))
    assert_close(exact.p_restored, plain.p_restored, atol=1e-4, rtol=1e-2)
    run = mechuq.run(model, "demo", out, "dud,dud_gradient,flue,llm_check", limit=2, decoding=mechuq.Decoding(3))
    assert all(run.results(name)["scored"].all() for name in run.methods)


@pytest.mark.parametrize("kind", ["bitsandbytes", "torchao"])
def test_a_saved_checkpoint(tmp_path, kind):
    model = mechuq.load(folder := saved(tmp_path, kind))
    assert_works(model, logits_of(folder), tmp_path / "run")
    other = mechuq.load(saved(tmp_path / "other", kind, seed=1))
    assert mechuq.load(folder).fingerprint == model.fingerprint != other.fingerprint


@pytest.mark.parametrize("kind", ["bitsandbytes", "torchao", "quanto"])
def test_a_users_bridge(tmp_path, kind):
    from transformer_lens.model_bridge import TransformerBridge

    inner = quantised(tmp_path, kind)
    keep_four_bits_unpacked(inner)
    expected = inner(IDS[None]).logits.detach()
    lens = TransformerBridge.boot_transformers(str(tmp_path / "plain"), hf_model=inner)
    assert_works(mechuq.Model(lens), expected, tmp_path / "run")


def test_an_adapter_on_four_bits(tmp_path):
    save_adapter(adapter := tmp_path / "adapter", saved(tmp_path, "bitsandbytes"))
    assert_works(mechuq.load(adapter), logits_of(adapter), tmp_path / "run")


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "phi3"])
def test_quantised_joint_projections_are_refused(tmp_path, architecture):
    with pytest.raises(mechuq.MechuqError, match="quanti"):
        mechuq.load(saved(tmp_path, "bitsandbytes", architecture))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["bitsandbytes", "torchao", "quanto"])
def test_a_plain_model_is_watched_and_left_as_it_was(tmp_path, kind):
    plain, tokenizer, prompt = quantised(tmp_path, kind), tiny.tokenizer(), IDS[None]
    unwatched = quantised(tmp_path, kind).generate(prompt, max_new_tokens=4)
    run = mechuq.run((plain, tokenizer), "demo", tmp_path / "run", "combined", limit=12, decoding=mechuq.Decoding(2))
    run = mechuq.add_label(run, "odd", {key: row % 2 for row, key in enumerate(run.table["id"])})
    detector = mechuq.Detector.fit(run, "combined")
    detector.scorer = replace(detector.scorer, calibration=Calibration(0.1, 0.0))
    for _ in range(2):  # bitsandbytes may rewrite the weights in the first
        with detector.watch(plain, tokenizer) as seen:
            written = plain.generate(prompt, max_new_tokens=4)
        assert torch.equal(written, unwatched)
        [expected] = detector.score((plain, tokenizer), prompt, answer=written[:, len(IDS) :])
        assert seen.verdicts(written)[0].risk == pytest.approx(expected.risk, abs=5e-3)
