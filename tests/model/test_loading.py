"""A checkpoint that lacks something, and the options of loading."""

import json
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
import transformers
from transformer_lens.model_bridge import TransformerBridge

import mechuq
from mechuq import MechuqError
from mechuq.labels import CrossEncoder
from tests import tiny

NO_TOKENIZER = "tokenizer's files are missing"


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2", "gemma2", "gpt_neox"])
@pytest.mark.parametrize("load", [mechuq.load, lambda folder: mechuq.Judge(str(folder)).open()])
def test_a_checkpoint_without_tokenizer_files_is_refused(tmp_path, architecture, load):
    tiny.hf_model(architecture).save_pretrained(tmp_path)
    with pytest.raises(MechuqError, match=NO_TOKENIZER):
        load(tmp_path)


@pytest.mark.parametrize("architecture", ["bert", "roberta", "deberta-v2", "xlm-roberta"])
def test_a_helper_without_tokenizer_files_is_refused(tmp_path, architecture):
    shape = {"vocab_size": 8, "hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(architecture, **shape, intermediate_size=8)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(MechuqError, match=NO_TOKENIZER):
        CrossEncoder(str(tmp_path))


def test_a_bridge_with_an_empty_tokenizer_is_refused(tmp_path):
    tiny.hf_model("qwen2").save_pretrained(tmp_path)
    lens = TransformerBridge.boot_transformers(str(tmp_path), device="cpu")
    with pytest.raises(MechuqError, match=NO_TOKENIZER):
        mechuq.trace(lens, "Who?")


@pytest.mark.parametrize(("method", "library"), [("bitsandbytes", "bitsandbytes"), ("gptq", "optimum")])
def test_a_missing_quantisation_library_is_named(tmp_path, method, library):
    if find_spec(library):
        pytest.skip(f"{library} is installed")
    config = Path(tiny.save(tmp_path), "config.json")
    quantised = {"quant_method": method, "load_in_4bit": method == "bitsandbytes", "bits": 4}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantised}))
    with pytest.raises(MechuqError, match=f"needs a library .*{library}"):
        mechuq.load(tmp_path)


@pytest.mark.parametrize("rest", ["cpu", "disk"])
def test_a_gpu_with_offloading_is_refused(folder_of, rest):
    with pytest.raises(MechuqError, match="partly on a GPU and partly offloaded"):
        mechuq.load(folder_of("llama"), {"model": 0, "lm_head": rest})


def test_a_given_template_is_kept_for_resuming_and_scoring(command, tmp_path):
    tiny.save("my-chat", template=None)
    Path("chat.jinja").write_text(tiny.CHAT)
    run = "run --model my-chat --data quiz.csv --columns question=Frage --out run --methods perplexity"
    score = "score detector --data quiz.csv --columns question=Frage --out scores.csv"
    assert "has no chat template" in command(run)[0]
    assert command(f"{run} --chat-template chat.jinja")[0] == command(run)[0] == 0
    assert command("fit run --out detector --method perplexity")[0] == 0
    risks = []
    for line in (score, f"{score} --chat-template chat.jinja"):
        assert command(line)[0] == 0
        risks.append(pd.read_csv("scores.csv")["risk"])
    assert risks[0].notna().all() and risks[0].equals(risks[1])
    Path("chat.jinja").write_text(tiny.NO_SYSTEM)
    assert "tokenizer differs" in command(f"{score} --chat-template chat.jinja")[0]


def test_a_studys_template_lies_beside_it(tmp_path):
    tiny.save(tmp_path / "my-chat", template=None)
    (tmp_path / "chat.jinja").write_text(tiny.CHAT)
    lines = ['model = "my-chat"', 'chat_template = "chat.jinja"', 'data = "demo"', "limit = 1", 'methods = "length"']
    (tmp_path / "study.toml").write_text("\n".join([*lines, "max_new_tokens = 1", "[runs.a]"]))
    [run] = mechuq.read_study(tmp_path / "study.toml", tmp_path / "out", "elsewhere").run(progress=False)
    assert run.manifest["model"]["chat_template"] == tiny.CHAT


def test_label_models_go_on_the_device_that_was_named(command, folder_of, monkeypatch):
    nli = tiny.save_helper("nli", "neutral", "entailment", "contradiction")
    monkeypatch.setattr("mechuq.labels.rules.NLI_MODEL", nli)
    llama, places = folder_of("llama"), []

    def chosen(device, can_spread=True):
        places.append(device)
        return "cpu"

    monkeypatch.setattr("mechuq.model.device.chosen_device", chosen)
    study = f'model = "{llama}"\ndata = "demo"\nlimit = 1\nmethods = "length"\nmax_new_tokens = 2\n'
    Path("study.toml").write_text(f'{study}label = "nli:0.3"\nlabels = ["nli"]\n[runs.a]')
    for line in (
        f"run --model {llama} --data quiz.csv --columns question=Frage --out run --methods length --label nli",
        "label run nli",
        f"label run judged --judge {llama} --max-tokens 1",
        "study study.toml --only a",
    ):
        places.clear()
        assert command(f"{line} --device cpu")[0] == 0 and set(places) == {"cpu"}, line
    places.clear()
    mechuq.add_label(mechuq.open_run("run"), "nli:0.4", device="cuda:1")
    assert places == ["cuda:1"]
