"use strict";
// Users' text reaches the page only through textContent, so it is never read as markup.

const PAGE_SIZE = 25;
const NOTABLE = ["confident error", "hesitant truth"];
const folded = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase(); // without accents

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function showExamples(root) {
  const data = JSON.parse(root.querySelector("script").textContent), form = root.querySelector("form");
  const { words: search, kind, risk, colour, values: withValues } = form.elements;
  const [previous, next] = root.querySelectorAll("button[name]");
  const headers = [...root.querySelectorAll("th")];
  const searchable = data.id.map((id, i) => folded([id, data.question[i], data.options[i], data.answer[i], data.references[i]].join("\n")));
  const kinds = { all: null, wrong: ["wrong", NOTABLE[0]], right: ["right", NOTABLE[1]] };
  for (const name of [...NOTABLE, ...new Set(data.kind)]) kinds[name] ??= [name];
  kind.parentElement.hidden = data.riskiestFirst;
  for (const [select, options] of [[kind, kinds], [risk, data.risks], [colour, data.colours]]) {
    for (const name of Object.keys(options)) add(select, "option", name).value = name;
  }
  const memory = `${location.pathname}#${root.id}`;
  let rows = [], page = 0, sorted = data.riskiestFirst ? headers.at(-1) : null, sign = -1, chosen = {};
  const column = (name) => chosen[name] ?? data[name];

  function select() {
    const { values = [], notable = [] } = data.risks[risk.value] ?? {};
    chosen = { risk: values, kind: [...data.kind] };
    for (const i of notable) chosen.kind[i] = NOTABLE[data.kind[i] === "wrong" ? 0 : 1];
    const words = folded(search.value).split(/\s+/), wanted = kinds[kind.value];
    const matches = (i) => words.every((word) => searchable[i].includes(word)) && (!wanted || wanted.includes(chosen.kind[i]));
    rows = [...data.id.keys()].filter(matches);
    for (const header of headers) header.ariaSort = header !== sorted ? null : sign > 0 ? "ascending" : "descending";
    if (sorted) {
      const values = column(sorted.dataset.column), collator = new Intl.Collator(undefined, { numeric: true });
      const order = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
      rows.sort((i, j) => (values[i] == null) - (values[j] == null) || sign * order(values[i], values[j]));
    }
  }

  function drawAnswer(cell, i) {
    const { values, top } = data.colours[colour.value];
    if (!data.tokens[i].length) cell.textContent = data.answer[i] || "(empty)";
    data.tokens[i].forEach((token, t) => {
      const span = add(cell, "span", token), value = values[i][t];
      if (value == null) return;
      span.title = value;
      if (withValues.checked) add(span, "sub", value.toFixed(2));
      span.style.background = `rgba(230, 159, 0, ${Math.min(1, Math.max(0, value) / top)})`;
    });
  }

  function draw() {
    const body = root.querySelector("tbody"), first = page * PAGE_SIZE, shown = rows.slice(first, first + PAGE_SIZE);
    body.replaceChildren();
    for (const i of shown) {
      const row = add(body, "tr");
      for (const { dataset: { column: name }, textContent } of headers) {
        const cell = add(row, "td"), value = column(name)[i];
        cell.dataset.name = textContent;
        if (name === "answer") drawAnswer(cell, i);
        else cell.textContent = typeof value === "number" ? value.toFixed(2) : value ?? "–";
        if (name === "question" && data.options[i]) add(cell, "div", data.options[i]).className = "options";
        if (name === "kind" && NOTABLE.includes(value)) cell.className = "notable";
      }
    }
    root.querySelector("output").textContent = rows.length ? `${first + 1} to ${first + shown.length} of ${rows.length}` : "No example matches";
    previous.disabled = page === 0;
    next.disabled = first + PAGE_SIZE >= rows.length;
  }

  function turnTo(number) {
    page = Math.max(0, Math.min(number, Math.ceil(rows.length / PAGE_SIZE) - 1));
    draw();
    const state = { ...Object.fromEntries(new FormData(form)), page, sorted: headers.indexOf(sorted), sign };
    try { sessionStorage.setItem(memory, JSON.stringify(state)); } catch {} // a browser may forbid storage
  }

  function recall() {
    let state;
    try { state = JSON.parse(sessionStorage.getItem(memory)); } catch {}
    if (!state) return;
    for (const select of [kind, risk, colour]) {
      select.selectedIndex = Math.max(0, [...select.options].findIndex(({ value }) => value === state[select.name]));
    }
    [search.value, withValues.checked] = [state.words, Boolean(state.values)];
    [page, sorted, sign] = [state.page, headers[state.sorted], state.sign];
  }

  function selectAnew() {
    select();
    turnTo(0);
  }

  for (const header of headers) {
    header.onclick = () => {
      [sorted, sign] = [header, sorted === header ? -sign : 1];
      selectAnew();
    };
  }
  form.onsubmit = () => false;
  search.oninput = kind.onchange = risk.onchange = selectAnew;
  colour.onchange = withValues.onchange = () => turnTo(page);
  previous.onclick = () => turnTo(page - 1);
  next.onclick = () => turnTo(page + 1);
  recall();
  select();
  turnTo(page);
}

document.querySelectorAll(".examples").forEach(showExamples);
