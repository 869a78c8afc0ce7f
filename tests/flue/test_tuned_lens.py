import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.testing import assert_close

import mechuq
from mechuq import Decoding, Detector, Edit, MechuqError, TunedLens, hooks
from mechuq.evaluation import layer_similarity
from mechuq.flue import tuned
from tests import tiny

TEXTS = [tiny.random_ids(count, seed=count) for count in (40, 25, 60)]
SHORT = Decoding(4, multiline=True)
QUICK = {"calibration_examples": 2, "lens_tokens": 32}


@pytest.fixture(scope="module")
def lens(model_of):
    return TunedLens.fit(model_of("llama"), TEXTS)


def states_of(name, texts):
    """Every block's output, by Hugging Face alone, without each text's first token."""
    plain, seen = tiny.hf_model(name), []
    for block in plain.transformer.h if name == "gpt2" else plain.model.layers:
        block.register_forward_hook(lambda *args: seen.append(args[2][0] if isinstance(args[2], tuple) else args[2]))
    with torch.no_grad():
        for ids in texts:
            plain(ids[None])
    return torch.cat([torch.cat(seen[at : at + 4])[:, 1:] for at in range(0, len(seen), 4)], dim=1).transpose(0, 1)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_maps_are_scikit_learns_ridge_toward_the_identity(model_of, name, monkeypatch):
    monkeypatch.setattr(tuned, "_AT_ONCE", 70)
    lens, seen, new = (
        TunedLens.fit(model_of(name), TEXTS),
        states_of(name, TEXTS),
        states_of(name, [tiny.random_ids(9)]),
    )
    scale, new_scale = (one.square().mean(-1, keepdim=True).sqrt() for one in (seen, new))
    unit, new_unit, found = (seen / scale).numpy(), (new / new_scale).numpy(), lens.translate(new)
    for layer in range(3):
        ridge = Ridge(alpha=tiny.D_MODEL).fit(unit[:, layer], unit[:, -1] - unit[:, layer])
        expected = new_unit[:, layer] + ridge.predict(new_unit[:, layer])
        np.testing.assert_allclose(found[:, layer] / scale[:, -1].mean(), expected, atol=1e-3)
    assert torch.equal(found[:, -1], new[:, -1]) and lens.tokens == 122


def test_a_lens_of_the_models_own_text_is_nearer_than_the_raw_state(model):
    states, lens = states_of("llama", TEXTS), TunedLens.fit(model, tokens=1024)
    raw, mapped = (
        torch.cosine_similarity(one, states[:, -1:], dim=-1).mean(0) for one in (states, lens.translate(states))
    )
    assert (mapped[:2] > raw[:2]).all() and 512 < lens.tokens <= 1024


def test_only_the_weights_and_the_seed_shape_it(model, monkeypatch):
    plain, steering = TunedLens.fit(model, tokens=64), Edit.steer("resid_pre", 1, torch.ones(tiny.D_MODEL))
    assert not torch.allclose(plain.maps, TunedLens.fit(model, tokens=64, seed=1).maps, atol=1e-2)
    monkeypatch.setattr(tuned, "_AT_ONCE", 32)
    with model.edited([steering]), model.lens.hooks(fwd_hooks=steering.hooks()):
        assert_close(TunedLens.fit(model, tokens=64).maps, plain.maps, atol=1e-3, rtol=0)
        assert len(model.edits) == 1 and model.has_user_hooks


def test_it_reads_long_texts_in_pieces_and_stops_at_a_limit(model, monkeypatch):
    monkeypatch.setattr(tuned, "_PIECE", 10)
    assert TunedLens.fit(model, [tiny.random_ids(25).tolist(), [5], ""]).tokens == 9 + 9 + 4
    assert TunedLens.fit(model, iter(["Who wrote it, and when? " * 9] * 9), tokens=21, layers="1").tokens == 21


def test_it_replaces_only_another_lens(lens, tmp_path):
    lens.save(path := tmp_path / "lens.safetensors")
    lens.only([1]).save(path)
    tiny.hf_model().save_pretrained(tmp_path)
    weights = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(MechuqError, match="not a lens"):
        lens.save(tmp_path / "model.safetensors")
    assert [*TunedLens.load(path).layers] == [1] and (tmp_path / "model.safetensors").read_bytes() == weights


def test_it_is_saved_whole_and_refused_on_another_model(lens, tmp_path):
    lens.save(path := tmp_path / "new" / "lens.safetensors")
    again, other = TunedLens.load(path), mechuq.Model(tiny.hf_model(seed=1), tiny.tokenizer())
    assert torch.equal(again.maps, lens.maps) and repr(again) == repr(lens)
    halved = tiny.hf_model().bfloat16(), tiny.tokenizer()
    assert mechuq.sample_layers(halved, "Who?", answer="a", lens=again).token_uncertainty.isfinite().all()
    for use in (
        lambda: mechuq.sample_layers(other, "Who?", lens=again),
        lambda: hooks.mix_layers(other.readout, [2], lens=again),
    ):
        with pytest.raises(MechuqError, match="fitted for another model"):
            use()
    path.write_bytes(path.read_bytes()[:-9])
    for bad in (path, tmp_path, tmp_path / "none"):
        with pytest.raises(MechuqError, match="missing or damaged"):
            TunedLens.load(bad)


@pytest.mark.parametrize(
    "use",
    [
        lambda model, lens: TunedLens.fit(model, []),
        lambda model, lens: TunedLens.fit(model, [[1, 10**6]]),
        lambda model, lens: TunedLens.fit(model, [{"role": "user"}]),
        lambda model, lens: TunedLens.fit(model, 5),
        lambda model, lens: TunedLens.fit(model, tokens=0),
        lambda model, lens: TunedLens.fit(model, layers="9"),
        lambda model, lens: lens.translate(torch.zeros(2, tiny.D_MODEL)),
        lambda model, lens: mechuq.sample_layers(model, "Who?", answer="a", lens=model.lens),
        lambda model, lens: mechuq.sample_layers(model, "Who?", answer="a", lens=lens.only([1])),
        lambda model, lens: hooks.mix_layers(model.readout, [2], lens=model.lens),
        lambda model, lens: hooks.mix_layers(model.readout, [4], lens=lens),
    ],
)
def test_bad_input_is_refused(model, lens, use):
    with pytest.raises(MechuqError):
        use(model, lens)


@pytest.mark.parametrize("layers", [None, "0-2", "adaptive"])
def test_sample_layers_and_the_hook_mix_the_translated_states(model, lens, layers):
    found = mechuq.sample_layers(model, "Who?", lens=lens, layers=layers, decoding=SHORT)
    block, answer = found.used[-1].nonzero()[:, 0].tolist(), found.ids[None, -1:]
    assert layers or block == [2, 3]
    mix = hooks.mix_layers(model.readout, block, positions=slice(-2, -1), lens=lens)
    model.lens.run_with_hooks(found.ids[None], fwd_hooks=mix)
    translated = lens.translate(states_of("llama", [found.ids])[-2:-1])[:, block]
    expected = hooks.Mixer(model.readout).measure(translated, block, answer[0])[0]
    for measures in (found.measures, mix.measures(answer)):
        assert_close(torch.stack([values.flatten()[-1] for values in measures.values()]), expected, atol=1e-3, rtol=0)


def test_a_run_fits_one_lens_whatever_its_data_and_resumes_with_it(run_in, model, examples, monkeypatch, tmp_path):
    def run(name, **options):
        return run_in(name, ["flue_tuned"], settings={"flue_tuned": QUICK}, shots=0, **options)

    whole, first = run("whole"), run("parts", shard="1/2", limit=2)
    others = run("others", examples=examples[12:], limit=1, seed=3)
    assert len({str(one.methods["flue_tuned"].prepared["lens"]) for one in (whole, first, others)}) == 1
    lens, row = TunedLens.fit(model, tokens=32), whole.answers.iloc[0]
    alone = mechuq.sample_layers(model, row["question"], row["context"], lens=lens, decoding=Decoding(3))
    np.testing.assert_allclose(whole.features("flue_tuned")[0], alone.to_frame().iloc[:, 1:], atol=1e-3)

    monkeypatch.delattr(TunedLens, "fit")
    assert not mechuq.dry_run(model, examples, first.path, ["flue_tuned"], limit=3).failures
    for ours, theirs in zip(run("parts").features("flue_tuned"), whole.features("flue_tuned"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    [stored] = (first.path / "prepared").iterdir()
    stored.write_bytes(stored.read_bytes()[:-1] + b"x")
    with pytest.raises(MechuqError, match="missing or damaged"):
        run("parts", limit=5)
    first.folder.remove()
    assert not first.path.exists()


def test_a_run_stores_how_often_each_layer_names_the_token(run_in, model, lens, tmp_path):
    lens.only([1, 2]).save(path := tmp_path / "lens")
    settings = {"flue": {"calibration_examples": 4, "layers": "1-2"}}
    assert layer_similarity(run_in(methods=["flue"], settings=settings, shots=0))["named_tuned"].isna().all()
    settings["flue_tuned"] = {"calibration_examples": 4, "lens": str(path)}
    run = run_in(methods=["flue", "flue_tuned"], settings=settings)
    table, named = layer_similarity(run), []
    for row in run.answers.itertuples():
        ids = mechuq.sample_layers(model, row.question, row.context, layers="3", decoding=Decoding(3)).ids
        states = states_of("llama", [ids[:-1]])[-len(row.tokens) :]
        top = torch.stack([model.readout(one).argmax(-1) for one in (states, lens.translate(states))], dim=1)
        named.append(top == torch.tensor(row.answer_ids)[:, None, None])
    raw, mapped = torch.cat(named).float().mean(0).numpy()
    np.testing.assert_allclose(table["named_raw"], raw, atol=1e-6)
    np.testing.assert_allclose(table["named_tuned"], [np.nan, *mapped[1:]], atol=1e-6)
    assert table["in_block"].tolist() == [False, True, True, False] and table["tokens"][0] == len(torch.cat(named))
    assert table["in_tuned_block"].tolist() == [False, False, True, True]


@pytest.mark.filterwarnings("ignore:.* is not clearly better than chance")
@pytest.mark.parametrize("method", ["flue_tuned", "fused"])
def test_a_detector_holds_the_lens_and_needs_no_run(run_in, model, lens, tmp_path, method):
    run = run_in(methods=["flue_tuned"], settings={"flue_tuned": QUICK}, shots=0, limit=12)
    run = mechuq.add_label(run, "odd", {key: row % 2 for row, key in enumerate(run.table["id"])})
    Detector.fit(run, method, compare=False).save(tmp_path / "detector")
    detector, row = Detector.load(tmp_path / "detector"), run.answers.iloc[0]
    stored = detector.score_run(run)["risk"][0]
    shutil.rmtree(run.path)
    assert detector.score(model, row["question"], row["context"]).risk == pytest.approx(stored, abs=1e-5)

    lens.save(tmp_path / "lens")
    other = run_in(
        "other",
        ["flue_tuned"],
        settings={"flue_tuned": {"lens": str(tmp_path / "lens"), "calibration_examples": 2}},
        shots=0,
        limit=1,
    )
    with pytest.raises(MechuqError, match="flue_tuned with lens="):
        detector.score_run(other)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_sampled_texts_start_as_the_models_own_input_does(model, monkeypatch, adds_bos):
    seen, prefill = [], tuned.prefill
    monkeypatch.setattr(model.text, "adds_bos", adds_bos)
    monkeypatch.setattr(
        tuned, "prefill", lambda own, firsts, **room: seen.extend(firsts) or prefill(own, firsts, **room)
    )
    TunedLens.fit(model, tokens=64)
    assert [first.ids[:-1].tolist() for first in seen] == [[model.tokenizer.bos_token_id] * adds_bos] * 2


def test_a_large_model_fits_only_some_layers_and_recompute_leaves_one_lens(run_in, monkeypatch):
    sized = [SimpleNamespace(n_layers=count, d_model=size) for count, size in ((32, 960), (32, 4096), (80, 16384))]
    small, large, huge = (tuned.affordable_layers(one, [one.n_layers - 2, one.n_layers - 1]) for one in sized)
    assert small == list(range(32)) and large == [0, 4, 7, 11, 14, 18, 22, 25, 29, 30, 31] and huge == [78, 79]

    run_in(methods=["flue_tuned"], settings={"flue_tuned": QUICK}, shots=0, limit=1)
    monkeypatch.setattr(tuned, "_FIT_BYTES", 0)
    settings = {"flue_tuned": QUICK | {"lens_tokens": 64}}
    run = run_in(methods=["flue_tuned"], settings=settings, recompute=["flue_tuned"], limit=1)
    assert layer_similarity(run)["named_tuned"].isna().tolist() == [True, True, False, False]
    assert len([*(run.path / "prepared").iterdir()]) == 1
