for (const view of document.querySelectorAll(".mechuq-explain:not([data-ready])")) {
  view.dataset.ready = "";
  const { tokens, token: explained, rival, colours } = JSON.parse(view.dataset.explanation);
  const one = (selector) => view.querySelector(selector);
  const buttons = [...view.querySelectorAll(".token")];
  const stretches = [...view.querySelectorAll(".stretch")];
  const LAYER_ROWS = ["Attention, question", "MLP, question", "Attention, answer", "MLP, answer"];
  const LEAST_SCALE = 0.1; // so that rounding does not look like a finding

  const visible = (text) => text.trim() || text.replaceAll(" ", "␣").replaceAll("\n", "↵");
  const quoted = (text) => `“${visible(text)}”`;
  const percent = (chance) => `${(100 * chance).toFixed(chance < 0.1 ? 1 : 0)}%`;
  const signed = (value) => (value > 0 ? "+" : "") + value.toFixed(2);
  const shade = (value, top) =>
    colours[value > 0 ? 1 : 0].replace("rgb", "rgba").replace(")", `, ${0.65 * Math.min(1, Math.abs(value) / top)})`);

  function scale(name, values, note = "") {
    const top = Math.max(LEAST_SCALE, ...values.map(Math.abs));
    const bar = Object.assign(document.createElement("span"), { className: "bar" });
    bar.style.background = `linear-gradient(to right, ${shade(-1, 1)}, ${shade(0, 1)}, ${shade(1, 1)})`;
    one(`.scale.${name}`).replaceChildren(`${signed(-top)} `, bar, ` ${signed(top)} \u2003${note}`);
    return top;
  }

  function add(map, kind, text) {
    const element = map.appendChild(document.createElement("div"));
    element.className = kind;
    element.textContent = text;
    return element;
  }

  function draw(name, rows, rowNames, top, colour = shade) {
    const map = one(`.map.${name}`);
    map.replaceChildren();
    map.style.gridTemplateColumns = `120px repeat(${rows[0].length}, minmax(13px, 1fr))`;
    rows.forEach((row, index) => {
      add(map, "name", rowNames[index]);
      row.forEach((value, layer) => {
        const cell = add(map, "cell", Math.abs(value) > top / 2 ? value.toFixed(top < 2 ? 2 : 1) : "");
        if (value === null) return; // a layer without heads
        cell.style.background = colour(value, top);
        cell.title = `${rowNames[index]}, layer ${layer}: ${signed(value)}`;
      });
    });
    add(map, "name", "Layer");
    rows[0].forEach((_, layer) => add(map, "tick", layer));
    return map;
  }

  function facts(token, index) {
    const likeliest = token.alternatives.map(([text, chance]) => `${quoted(text)} ${percent(chance)}`).join(", ");
    const leansOn = token.leansOn === "passage" ? "the passage" : token.leansOn;
    return [
      `${quoted(token.text)} has a probability of ${percent(token.probability)}. The likeliest are ${likeliest}.`,
      token.without === null ? "" : `It leans on ${leansOn}: without the passage it has ${percent(token.without)}.`,
      token.settlesAt === null ? "" : `It leads from layer ${token.settlesAt} on.`,
      rival === null || index !== explained ? "" : `Its effects are measured against ${quoted(rival)}.`,
    ].join(" ");
  }

  function show(index) {
    const token = tokens[index];
    buttons.forEach((button, place) => button.setAttribute("aria-pressed", place === index));
    one(".facts").textContent = facts(token, index);

    const top = scale("words", token.words, "A long text goes by sentences, and its strongest two by words.");
    stretches.forEach((stretch, place) => {
      stretch.style.background = shade(token.words[place], top);
      stretch.title = signed(token.words[place]);
    });
    const sizes = token.words.map(Math.abs);
    const strongest = stretches[sizes.indexOf(Math.max(...sizes))];
    if (strongest) one(".prompt").scrollTop = strongest.offsetTop - one(".prompt").clientHeight / 2;

    const withoutFirstMlp = token.layers.flatMap((row, place) => row.slice(place % 2));
    const note = "Layer 0's MLP acts as part of the embedding, and does not set the scale.";
    draw("layers", token.layers, LAYER_ROWS, scale("layers", withoutFirstMlp, note));
    draw("heads", token.heads, token.heads.map((_, head) => `Head ${head}`), scale("heads", token.heads.flat()));
    const lens = draw("lens", [token.lens], ["Probability"], 1, (chance) => `rgba(85, 85, 85, ${0.6 * chance})`);
    add(lens, "name", "Likeliest");
    for (const text of token.lensTokens) add(lens, "word", visible(text)).style.fontWeight = text === token.text ? 700 : 400;
  }

  buttons.forEach((button, index) => {
    button.style.setProperty("--probability", `${100 * tokens[index].probability}%`);
    button.addEventListener("click", () => show(index));
  });
  one(".negative").style.background = shade(-0.6, 1);
  one(".positive").style.background = shade(0.6, 1);
  show(explained);
}
