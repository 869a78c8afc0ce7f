import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import mechuq
from mechuq import MechuqError
from mechuq.hub import require_model
from mechuq.labels import CrossEncoder


class Gate(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()

    do_GET = do_HEAD


@pytest.fixture
def gated_hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()


@pytest.mark.usefixtures("gated_hub")
@pytest.mark.parametrize("load", [mechuq.load, require_model, CrossEncoder])
def test_a_gated_model_gets_advice_on_licence_and_login(load):
    with pytest.raises(MechuqError, match=r"accept its licence .* log in"):
        load("lab/model")


@pytest.mark.usefixtures("gated_hub")
@pytest.mark.parametrize("options", [{"methods": ["length", "sar"]}, {"methods": ["length"], "label": "nli"}])
def test_helper_models_are_reached_before_the_first_example(model, tmp_path, options):
    with pytest.raises(MechuqError, match="gated"):
        mechuq.run(model, "demo", tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_model_missing_offline_points_to_the_dry_run(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(MechuqError, match="first do a --dry-run"):
        mechuq.load("lab/model")


@pytest.mark.hub
def test_after_a_dry_run_the_same_run_works_offline(monkeypatch, tmp_path):
    arguments = lambda: mechuq.load("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu"), "demo", tmp_path, ["length"]
    options = {"limit": 1, "shots": 0, "decoding": mechuq.Decoding(2)}
    assert mechuq.dry_run(*arguments, **options).examples == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert mechuq.run(*arguments, **options).table["length"].tolist() == [2]
