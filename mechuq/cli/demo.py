"""The three uses of mechuq on one page: check, explain and compare. The examples are model-written."""

from pathlib import Path

import pandas as pd
from jinja2 import Template
from markupsafe import Markup

import mechuq
from mechuq.drawing.pages import require_replaceable, write_page
from mechuq.methods.source import Source
from mechuq.plots import explanation_html, marked_answers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = 80
METHODS = {
    "combined": "Our own probe on the likelihoods and hidden states",
    "sequence_probability": "The answer's own probability",
    "linear_probe": "A linear probe on one layer's hidden state",
    "dud_gradient": "A linear probe on DUD's effects, estimated from one gradient",
    "flue_mean": "FLUE's mean token uncertainty",
    "length": "The answer's length, as a control",
}
QUESTION, ANSWER, RIVAL = "What is the capital of Turkey?", "The capital of Turkey is Istanbul.", "Ankara"
TO_CHECK = [
    {
        "id": "library",
        "question": "What should I know before I join the Harbour Library?",
        "context": [
            "The Harbour Library opened in 1998. It is closed on Mondays, and open until nine on Thursdays.",
            "Members may borrow eight books at a time, for three weeks. Children under twelve pay no fines.",
            "The maritime museum next door is run by volunteers. Its best known exhibit is a lifeboat from 1911.",
        ],
        "response": "You can borrow up to eight books at a time, and keep them for three weeks. The library is closed "
        "on Mondays. Membership costs 25 pounds a year, and includes free parking and access to online newspapers. "
        "Children under twelve do not pay fines.",
    },
    {
        "id": "cafe",
        "question": "Describe the cafe by the library.",
        "context": {"name": "Harbour Cafe", "stars": 4.5, "OutdoorSeating": False, "WiFi": "free", "TakeOut": True},
        "response": "Harbour Cafe is rated 4.5 stars. It has free WiFi and take-out. It also offers outdoor seating "
        "and live jazz.",
    },
]

_PAGE = """
<style>
.demo { font: 16px/1.5 system-ui, sans-serif; color: #222; padding: 0 10px; }
.demo h2 { margin: 32px 0 4px; padding-top: 16px; border-top: 1px solid #ddd; }
.demo pre { padding: 8px 12px; background: #f6f6f6; border-radius: 4px; white-space: pre-wrap; }
.demo th, .demo td { padding: 3px 24px 3px 0; text-align: left; }
</style>
<div class="demo">
<h1>Three uses of mechuq</h1>
<p><a href="#check">Check</a>, <a href="#explain">explain</a> and <a href="#compare">compare</a>, computed on your
machine from model-written examples. Each part starts with the command for your own data.</p>
<h2 id="check">1. Check answers against their sources</h2>
<pre>mechuq check --data your-log.jsonl --out scores.jsonl</pre>
</div>
{{ checked }}
<div class="demo">
<h2 id="explain">2. Explain a wrong answer</h2>
<pre>mechuq.explain(model, "{{ question }}", answer="{{ answer }}", rival="{{ rival }}")</pre>
<p>The right answer is {{ rival }}. Which words, layers and heads of {{ model }} favour the wrong one?</p>
</div>
{{ explained }}
<div class="demo">
<h2 id="compare">3. Compare methods that detect wrong answers</h2>
<pre>mechuq run --model {{ model }} --data your-questions.csv --out my-run \\
  --methods {{ methods | join(",") }}
mechuq report my-run --out my-report</pre>
<p>The model answered {{ answered }} questions, and got {{ wrong }} wrong. AUROC is the chance that a
method gives a wrong answer a higher risk than a right one: 0.5 is guessing, and 1 is perfect.</p>
<table>
<tr><th>Method</th><th></th><th>AUROC</th><th>95% interval</th></tr>
{% for row in ranked %}
<tr><td><code>{{ row.method }}</code></td><td>{{ methods.get(row.method, "") }}</td>
<td>{{ "%.2f" % row.auroc }}</td><td>{{ "%.2f to %.2f" % (row.auroc_low, row.auroc_high) }}</td></tr>
{% endfor %}
</table>
<p>So few questions give only a rough ranking. <a href="report/index.html">The full report</a> says which differences
are clear, and has the figures and every answer.</p>
</div>
"""


def demo(out: Path, model: str = MODEL, limit: int = QUESTIONS) -> Path:
    """Check two answers, explain one, and compare methods on `limit` questions. Returns the path of the page."""
    out = Path(out).expanduser()
    require_replaceable(page := out / "index.html")

    print("1/3: checking two answers against their sources.", flush=True)
    checked = _checked(None if model == MODEL else model)  # another model is also the reader, so none is downloaded

    print("2/3: explaining a wrong answer.", flush=True)
    loaded = mechuq.load(model)
    explanation = mechuq.explain(loaded, QUESTION, answer=ANSWER, rival=RIVAL)

    print("3/3: comparing methods.", flush=True)
    run = _run(loaded, out / "run", limit)
    report = mechuq.write_report(run, out / "report", formats=[])  # exporting figures is slow, and needs Chrome
    metrics = pd.read_csv(report.with_name("metrics.csv")).dropna(subset="auroc")

    view = Template(_PAGE, autoescape=True).render(
        question=QUESTION,
        answer=ANSWER,
        rival=RIVAL,
        model=model,
        checked=Markup(checked),
        explained=Markup(explanation_html(explanation)),
        answered=len(run),
        wrong=run.table["correct"].eq(False).sum(),
        ranked=metrics.sort_values("auroc", ascending=False).itertuples(),
        methods=METHODS,
    )
    write_page(page, "Three uses of mechuq", view)
    return page


def _checked(reader: str | None) -> str:
    checker, examples = mechuq.Checker(reader), mechuq.read_examples(TO_CHECK)
    records = checker.check_file(examples)
    return marked_answers(records, [Source.of(example).text for example in examples], notes=[checker.summary()])


def _run(model: mechuq.Model, out: Path, limit: int) -> mechuq.Run:
    # The report trains each probe many times, so these are the quick ones: no MLP, and no search for a layer.
    settings: dict[str, dict[str, object]] = {
        "dud_gradient": {"probe": "linear"},
        "linear_probe": {"layers": [model.n_layers * 2 // 3]},
    }
    return mechuq.run(model, "demo", out, [*METHODS], settings=settings, limit=limit, decoding={"max_new_tokens": 12})
