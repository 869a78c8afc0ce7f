import hashlib
import json
import shutil
import socket
import sys
import threading
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pandas as pd
import pytest
import torch
import transformers

import mechuq
from mechuq import Example, Judge, MechuqError
from mechuq.runs import labelling
from tests import tiny
from tests.synthetic import make_run

KEY = "sk-made-up-for-a-test"
WRONG = [False, True] * 4


class Handler(BaseHTTPRequestHandler):
    """Replies with what `server.reply` gives for a prompt: a text, None, or the status of an error."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][0]["content"]
        self.server.asked[prompt] += 1
        self.server.keys.add(self.headers["Authorization"])
        self.server.requests.append((str(self.headers), request))
        unsupported = [name for name in self.server.unsupported if name in request]
        reply = 400 if unsupported else self.server.reply(prompt)
        body = {"choices": [{"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}]}
        if isinstance(reply, int):
            body = {"error": {"message": f"No, {self.headers['Authorization']}"}}
        if unsupported:
            body = {"error": {"message": self.server.unsupported[unsupported[0]], "param": unsupported[0]}}
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *details):
        pass


def fairly(prompt):
    return "Incorrect." if "<response>\nwrong" in prompt else "Correct."


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.keys, server.reply = Counter(), set(), fairly
        server.requests, server.unsupported = [], {}
        server.judge = Judge("fair", f"http://127.0.0.1:{server.server_port}/v1", "JUDGE_KEY", retries=2)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run", ["length"], wrong=WRONG)


def judged(run, judge, name="judged"):
    return mechuq.add_label(run, name, judge=judge, progress=False)


def test_a_server_labels_through_rate_limits_and_its_key_is_not_stored(run, server):
    together = threading.Barrier(4, timeout=60)

    def limited(prompt):
        if server.asked[prompt] < 3:
            return 429
        together.wait()
        return fairly(prompt)

    server.reply = limited
    judged(run, server.judge)
    answers = mechuq.open_run(run.path, "judged").answers
    assert (~answers["correct"]).tolist() == WRONG and answers["judge_reply"][1] == "Incorrect."
    assert server.keys == {f"Bearer {KEY}"}
    assert not any(KEY.encode() in path.read_bytes() for path in run.path.rglob("*.*"))


@pytest.fixture
def openai_account(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", f"private-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private-header")


@pytest.mark.parametrize(
    ("variable", "key"), [(None, "none"), ("JUDGE_KEY", KEY), ("UNSET", "none"), ("OPENAI_API_KEY", "private-API_KEY")]
)
def test_another_server_gets_only_the_key_that_is_named(openai_account, server, monkeypatch, variable, key):
    monkeypatch.setenv("OPENAI_BASE_URL", server.judge.base_url)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private-header\nauthorization: Bearer private-token")
    list(replace(server.judge, key_variable=variable).open().replies(["Well?"]))
    [(headers, _)] = server.requests
    assert server.keys == {f"Bearer {key}"} and "private" not in headers.replace(key, "")


def test_a_server_that_wants_a_key_says_how_to_give_one(openai_account, run, server):
    server.reply = lambda prompt: 401
    with pytest.raises(MechuqError, match="--key-variable"):
        judged(run, replace(server.judge, key_variable=None))


@pytest.fixture
def unsent(monkeypatch):
    """The requests that the client would have sent. No connection can be made."""
    requests = []

    def send(client, request, **options):
        requests.append(request)
        http = sys.modules[type(request).__module__.partition(".")[0]]
        return http.Response(200, json={"choices": []}, request=request)

    monkeypatch.setattr(openai.DefaultHttpxClient, "send", send)
    monkeypatch.delattr(socket, "getaddrinfo")
    return requests


@pytest.mark.parametrize(
    ("url", "is_openai"),
    [
        ("https://api.openai.com/v1", True),
        ("https://EU.api.openai.com/v1/", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example.invalid/v1", False),
        ("https://api.openai.com@example.invalid/v1", False),
        ("https://example.invalid/api.openai.com", False),
    ],
)
def test_only_openai_gets_the_account_and_the_newer_limit_unasked(openai_account, unsent, url, is_openai):
    list(Judge("any", url, max_tokens=9).open().replies(["Well?"]))
    [request] = unsent
    account = {"Bearer private-API_KEY", "private-ORG_ID", "private-PROJECT_ID"}
    assert account & set(request.headers.values()) == (account if is_openai else set())
    assert json.loads(request.content)["max_completion_tokens" if is_openai else "max_tokens"] == 9


def test_a_reasoning_model_gets_the_settings_that_it_takes(run, server):
    server.unsupported = {"max_tokens": "Use 'max_completion_tokens' instead.", "temperature": "Only 1 is supported."}
    assert (~judged(run, replace(server.judge, max_tokens=9, at_once=1)).table["correct"]).tolist() == WRONG
    assert [request.get("max_completion_tokens") for _, request in server.requests] == [None, *[9] * 9]
    with pytest.warns(UserWarning, match="Only 1 is supported"):
        judged(run, replace(server.judge, temperature=0.5), "warm")


def test_unclear_replies_leave_no_label_and_only_they_are_asked_again(run, server):
    odd = {"question 1?": "", "question 2?": None, "question 3?": "Hard to say.", "question 4?": 400}
    server.reply = lambda prompt: next((odd[key] for key in odd if key in prompt), fairly(prompt))
    with pytest.warns(UserWarning, match="4 replies were unclear"):
        answers = judged(run, server.judge).answers
    assert answers["correct"].isna().tolist() == [False, *[True] * 4, *[False] * 3]
    assert answers["judge_reply"][3] == "Hard to say." and "No, Bearer <key>" in answers["judge_reply"][4]
    server.reply = fairly
    assert (~judged(run, server.judge).table["correct"]).tolist() == WRONG and server.asked.total() == 12


@pytest.mark.parametrize(("status", "message"), [(429, "429.*are saved"), (401, "Set JUDGE_KEY")])
def test_a_failure_keeps_the_labels_so_far(run, server, status, message):
    server.reply = lambda prompt: status if "question 5?" in prompt else fairly(prompt)
    with pytest.raises(MechuqError, match=message) as failure:
        judged(run, replace(server.judge, at_once=1))
    assert mechuq.open_run(run.path, "judged").table["correct"].count() == 5 and KEY not in str(failure.value)
    server.reply, server.asked = fairly, Counter()
    assert judged(run, server.judge).table["correct"].count() == 8 and server.asked.total() == 3


def test_labels_are_saved_as_they_come(run, server, monkeypatch):
    monkeypatch.setattr(labelling, "SAVE_EVERY_SECONDS", -1)
    saved = []

    def watching(prompt):
        saved.extend(len(table) for _, table in run.folder.tables("labels"))
        return fairly(prompt)

    server.reply = watching
    judged(run, replace(server.judge, at_once=1))
    assert saved == [*range(1, 8)]


def test_a_name_holds_one_judge(run, server):
    judged(mechuq.add_label(run, "mine", {"q0": True}), server.judge)
    for change in ({"model": "other"}, {"instruction": "Be kind."}, {"base_url": f"{server.judge.base_url}/other"}):
        with pytest.raises(MechuqError, match="another judge"):
            judged(run, replace(server.judge, **change))
    with pytest.raises(MechuqError, match="not a judge's"):
        judged(run, server.judge, "mine")
    with pytest.raises(MechuqError, match="labels of a judge"):
        mechuq.add_label(run, "judged", {"q0": True})
    assert server.asked.total() == 8


def test_without_references_it_goes_by_the_passage_or_says_why_not(run_in, server):
    bare = Example("bare", "Who?", response="Ada")
    with pytest.raises(MechuqError, match="nothing to go by"):
        judged(run_in("bare", examples=[bare]), server.judge)
    examples = [Example("a", "Who?", "Ada did.", response="Ada"), Example("b", "Who?", "Bo did.", response=""), bare]
    with pytest.warns(UserWarning, match="1 answers have neither a reference nor a passage"):
        labels = judged(run_in(examples=examples), server.judge).table["correct"]
    [prompt] = server.asked
    assert labels.tolist() == [True, False, pd.NA] and "<passage>\nAda did." in prompt


def test_the_command_writes_the_replies(command, run, server):
    status, output = command(f"label run judged --judge fair --base-url {server.judge.base_url} --replies replies.csv")
    assert status == 0 and "4 of 8 labelled answers are right" in output
    assert pd.read_csv("replies.csv")["judge_reply"].tolist() == ["Correct.", "Incorrect."] * 4
    assert "is for a judge" in command(f"label run judged --base-url {server.judge.base_url}")[0]


@pytest.mark.filterwarnings("ignore:.* replies were unclear")
def test_a_local_model_replies_in_batches_as_transformers_does_alone(run, folder_of):
    judge = Judge(folder_of("llama"), instruction="Grade.", max_tokens=4, device="cpu")
    replies = judged(run, judge).answers["judge_reply"]
    model = transformers.AutoModelForCausalLM.from_pretrained(judge.model, dtype=torch.float32)
    tokenizer = tiny.tokenizer()
    for example, reply in zip(run.examples(), replies, strict=True):
        chat = [{"role": "user", "content": judge.prompt(example)}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert reply == tokenizer.decode(ids, skip_special_tokens=True)
    too_long = judged(run, replace(judge, max_tokens=2000), "long").answers
    assert too_long["correct"].isna().all() and "the judge reads 1024" in too_long["judge_reply"][0]


def test_a_local_judge_is_known_by_every_weight_and_by_an_older_runs_sample(run, folder_of, tmp_path, monkeypatch):
    verdicts = iter([True, *[None] * 7] * 3)
    monkeypatch.setattr(labelling, "read_verdict", lambda *reply: next(verdicts))
    judge = Judge(str(shutil.copytree(folder_of("llama"), tmp_path / "judge")), max_tokens=1, device="cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(judge.model, dtype=torch.float32)
    starts = torch.cat([weights.detach().flatten()[:64] for weights in model.parameters()]).bfloat16().float()
    with pytest.warns(UserWarning, match="7 replies were unclear"):
        judged(run, judge)
    with run.folder.editing() as manifest:
        sampled = hashlib.sha256(starts.numpy().tobytes()).hexdigest()[:16]
        manifest["judges"]["judged"] = judge.describe() | {"fingerprint": sampled}
    with pytest.warns(UserWarning, match="6 replies were unclear"):
        assert judged(run, judge).table["correct"].count() == 2

    model.model.layers[0].mlp.down_proj.weight.data[-1, -1] += 1
    model.save_pretrained(tmp_path / "edited")
    shutil.copytree(tmp_path / "edited", judge.model, dirs_exist_ok=True)
    with pytest.raises(MechuqError, match="another judge, whose weights differ"):
        judged(run, judge)
