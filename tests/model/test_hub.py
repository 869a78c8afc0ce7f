import errno
import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import datasets
import pytest
from huggingface_hub import constants, file_download, hf_api

import mechuq
from mechuq import MechuqError
from mechuq.data import sources
from mechuq.labels import CrossEncoder
from mechuq.model.hub import require_model

QUESTION = b'{"question": "Who?", "answer": ["Ann"]}'


class Hub(BaseHTTPRequestHandler):
    """Serves a folder as the model lab/open, and a question as the dataset lab/open. All others are gated."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        body = self.content(self.path.partition("?")[0])
        status, error = (
            (401, "GatedRepo") if "lab/open" not in self.path else (200, "") if body else (404, "EntryNotFound")
        )
        is_faulty = self.path.endswith(self.server.faulty)
        if is_faulty and self.server.fault != "cut":
            status, error = self.server.fault, ""
        self.send_response(status)
        headers = {
            "X-Error-Code": error,
            "X-Repo-Commit": "0" * 40,
            "ETag": sha1(body).hexdigest(),
            "Content-Length": len(body),
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:0] if is_faulty and self.server.fault == "cut" else body)

    do_GET = do_POST = do_HEAD

    def content(self, path):
        file = self.server.folder / path.rpartition("/")[2]
        if "datasets/" not in path:
            return file.read_bytes() if file.is_file() else b""
        if "/resolve/" in path:
            return QUESTION * (file.name == "validation.jsonl")
        listing = [{"type": "file", "path": "validation.jsonl", "size": len(QUESTION), "oid": "0"}]
        is_listing = "/tree/" in path or "/paths-info/" in path
        return json.dumps(listing if is_listing else {"id": "lab/open", "sha": "0" * 40}).encode()


@pytest.fixture
def hub(monkeypatch, tmp_path, folder_of):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.asked, server.faulty = Path(folder_of("llama")), [], ()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps the address that it first saw
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        local = {"HF_ENDPOINT": address, "HF_DATASETS_CACHE": tmp_path / "datasets"}
        local["DOWNLOADED_DATASETS_PATH"] = tmp_path / "downloads"
        for name, value in (local | {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}).items():
            monkeypatch.setattr(datasets.config, name, value)
        yield server
        server.shutdown()


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("load", [mechuq.load, require_model, CrossEncoder])
def test_a_gated_model_gets_advice_on_licence_and_login(load):
    with pytest.raises(MechuqError, match=r"accept its licence .* log in"):
        load("lab/model")


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("options", [{"methods": ["length", "sar"]}, {"methods": ["length"], "label": "nli"}])
def test_helper_models_are_reached_before_the_first_example(model, tmp_path, options):
    with pytest.raises(MechuqError, match="gated"):
        mechuq.run(model, "demo", tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("load", [mechuq.load, CrossEncoder])
@pytest.mark.parametrize("faulty", [".json", "model.safetensors"])
@pytest.mark.parametrize(("fault", "message"), [(429, "limiting your"), (503, "hub failed"), ("cut", "cut off")])
def test_a_failed_download_is_named(hub, monkeypatch, load, faulty, fault, message):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client waits between its tries
    hub.faulty, hub.fault = faulty, fault
    with pytest.raises(MechuqError, match=message):
        load("lab/open")


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("load", [mechuq.load, require_model, CrossEncoder])
def test_a_full_disk_is_named(monkeypatch, load):
    def download(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", download)
    with pytest.raises(MechuqError, match=r"disk is full.*HF_HOME"):
        load("lab/open")


def test_a_model_missing_offline_points_to_the_dry_run(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(MechuqError, match="first do a --dry-run"):
        mechuq.load("lab/model")


@pytest.mark.usefixtures("hub")
def test_a_cached_configuration_does_not_pass_for_the_weights_offline(monkeypatch):
    require_model("lab/open")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(MechuqError, match="first do a --dry-run"):
        require_model("lab/open")


def test_after_a_dry_run_the_same_run_works_offline(hub, monkeypatch, tmp_path):
    arguments = lambda: mechuq.load("lab/open", "cpu"), "demo", tmp_path / "run", ["length"]
    options = {"limit": 1, "shots": 0, "decoding": mechuq.Decoding(2)}
    assert mechuq.dry_run(*arguments, **options).examples == 1 and hub.asked
    hub.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert mechuq.run(*arguments, **options).table["length"].tolist() == [2] and not hub.asked
    require_model("lab/open")


def test_a_dataset_from_the_hub_is_read_again_offline(hub, monkeypatch):
    monkeypatch.setitem(sources.HUB, "nq_open", sources.HubDataset("lab/open", None, "validation"))
    online = mechuq.read_examples("nq_open")
    hub.asked.clear()
    for settings in (constants, datasets.config):
        monkeypatch.setattr(settings, "HF_HUB_OFFLINE", True)
    assert mechuq.read_examples("nq_open") == online and online[0].references == ["Ann"] and not hub.asked


@pytest.mark.usefixtures("hub")
def test_a_gated_dataset_gets_advice_on_licence_and_login():
    with pytest.raises(MechuqError, match=r"accept its licence .* log in"):
        mechuq.read_examples("nq_open")
