"use strict";
// Users' text reaches the page only through textContent, so it is never read as markup.

const PAGE_SIZE = 25;
const TOOLBAR = 18; // the strip above a figure, which keeps the toolbar off its legend
const NOTABLE = ["confident error", "hesitant truth"];
const ownData = (element) => JSON.parse(element.querySelector("script").textContent);

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function showExamples(root) {
  const data = ownData(root);
  const search = root.querySelector("input");
  const [kind, risk, colour] = root.querySelectorAll("select");
  const [previous, next] = root.querySelectorAll("button[name]");
  const headers = [...root.querySelectorAll("th")];
  const searchable = data.id.map((id, i) => [id, data.question[i], data.options[i], data.answer[i], data.references[i]].join("\n").toLowerCase());
  const kinds = { all: null, wrong: ["wrong", NOTABLE[0]], right: ["right", NOTABLE[1]] };
  for (const name of [...NOTABLE, ...new Set(data.kind)]) kinds[name] ??= [name];
  kind.parentElement.hidden = data.riskiestFirst;
  for (const [select, options] of [[kind, kinds], [risk, data.risks], [colour, data.colours]]) {
    for (const name of Object.keys(options)) add(select, "option", name);
  }
  const column = (name) => (name === "risk" ? data.risks[risk.value] ?? [] : data[name]);
  let rows = [], page = 0, sorted = null, sign = 1;

  function select() {
    const words = search.value.toLowerCase(), wanted = kinds[kind.value];
    rows = data.id.map((_, i) => i).filter((i) => searchable[i].includes(words) && (!wanted || wanted.includes(data.kind[i])));
    if (sorted) {
      const values = column(sorted.dataset.column), collator = new Intl.Collator(undefined, { numeric: true });
      const order = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
      rows.sort((i, j) => (values[i] == null) - (values[j] == null) || sign * order(values[i], values[j]));
    }
    page = 0;
    draw();
  }

  function drawAnswer(cell, i) {
    const { values, top } = data.colours[colour.value];
    if (!data.tokens[i].length) cell.textContent = data.answer[i] || "(empty)";
    data.tokens[i].forEach((token, t) => {
      const span = add(cell, "span", token), value = values[i][t];
      if (value == null) return;
      span.title = value;
      span.style.background = `rgba(230, 159, 0, ${Math.min(1, Math.max(0, value) / top)})`;
    });
  }

  function draw() {
    const body = root.querySelector("tbody"), first = page * PAGE_SIZE, shown = rows.slice(first, first + PAGE_SIZE);
    body.replaceChildren();
    for (const i of shown) {
      const row = add(body, "tr");
      for (const { dataset: { column: name } } of headers) {
        const cell = add(row, "td"), value = column(name)[i];
        if (name === "answer") drawAnswer(cell, i);
        else cell.textContent = typeof value === "number" ? value.toFixed(2) : value ?? "–";
        if (name === "question" && data.options[i]) add(cell, "div", data.options[i]).className = "options";
        if (name === "id") cell.title = value;
        if (name === "kind" && NOTABLE.includes(value)) cell.className = "notable";
      }
    }
    root.querySelector("output").textContent = rows.length ? `${first + 1} to ${first + shown.length} of ${rows.length}` : "No example matches";
    previous.disabled = page === 0;
    next.disabled = first + PAGE_SIZE >= rows.length;
  }

  function sortBy(header, direction) {
    sorted?.removeAttribute("aria-sort");
    [sorted, sign] = [header, direction];
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    select();
  }

  for (const header of headers) header.onclick = () => sortBy(header, sorted === header ? -sign : 1);
  search.oninput = kind.onchange = risk.onchange = select;
  colour.onchange = draw;
  previous.onclick = () => { page -= 1; draw(); };
  next.onclick = () => { page += 1; draw(); };
  if (data.riskiestFirst) sortBy(headers.at(-1), -1);
  else select();
}

// A figure is laid out at its printed size, and enlarged as a whole to fill its place on the page.
function showFigure(holder) {
  const { data, layout } = ownData(holder), drawing = add(holder, "div");
  const buttons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
  drawing.style.width = `${layout.width}px`;
  function fit() {
    const scale = holder.clientWidth / layout.width;
    drawing.style.transform = `scale(${scale})`;
    holder.style.paddingTop = `${TOOLBAR * scale}px`;
    holder.style.height = `${layout.height * scale}px`;
  }
  fit();
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(holder);
  Plotly.newPlot(drawing, data, layout, { displaylogo: false, modeBarButtons: buttons, toImageButtonOptions: { format: "svg" } });
}

document.querySelectorAll(".examples").forEach(showExamples);
document.querySelectorAll(".plot").forEach(showFigure);
