// Replaces the static form. Users' text reaches the page only through textContent, so it is never read as markup.
for (const view of document.querySelectorAll(".mechuq-explain[data-explanation]:not([data-ready])")) {
  view.dataset.ready = "";
  const { tokens, token: explained, pieces, stretches, answerStart, layerRows, lensName, shades } = JSON.parse(view.dataset.explanation);
  const one = (selector) => view.querySelector(selector);
  const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
  const KINDS = ["Total effect", "Direct effect"];
  const AROUND = 5; // tokens that are shown on each side of one that a head looks at

  const quoted = (text) => `“${text.trim() || text.replaceAll(" ", "␣").replaceAll("\n", "↵") || "…"}”`;
  const signed = (value) => (value === null ? "none" : (value > 0 ? "+" : "") + value.toFixed(2).replace("-", "−"));
  const joined = (start, stop) => pieces.slice(start, stop).join("");

  function add(parent, tag, className = "", textContent = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
  }

  function shade(element, value, top) {
    if (value === null) return; // a layer without heads
    const share = Math.max(-1, Math.min(1, value / top));
    element.style.background = shades[Math.round(((share + 1) / 2) * (shades.length - 1))];
    if (Math.abs(share) > 0.8) element.style.color = "#fff";
  }

  function colourBar(parent, title, top) {
    const scale = add(parent, "div", "scale");
    add(scale, "span", "", title);
    const bar = add(add(scale, "span", "ends", signed(-top)), "span", "bar");
    bar.style.background = `linear-gradient(to right, ${shades})`;
    bar.after(signed(top));
  }

  function section(name, title, note) {
    const part = add(one(".maps"), "section", name);
    add(add(part, "h3", "", title), "small", "", note);
    return part;
  }

  // Lets a click, a touch or the arrow keys choose a cell, in all `grids` at once, and has `tell` write its values.
  function choosable(part, grids, tell) {
    const readout = add(part, "div", "readout");
    readout.ariaLive = "polite";
    let chosen = [0, 0];
    function choose(row, column) {
      if (!grids[0].cells[row]?.[column]) return;
      for (const { cells } of grids) {
        cells[chosen[0]][chosen[1]].classList.remove("on");
        cells[row][column].classList.add("on");
      }
      chosen = [row, column];
      readout.replaceChildren();
      tell(readout, row, column);
    }
    for (const { holder, cells } of grids) {
      const pick = (row, column) => {
        choose(row, column);
        const cell = cells[chosen[0]][chosen[1]]; // the readout sticks to the foot of the screen, and must not cover it
        cell.style.scrollMarginBottom = `${readout.offsetHeight + 8}px`;
        cell.scrollIntoView({ block: "nearest", inline: "nearest" });
      };
      Object.assign(holder, { tabIndex: 0, role: "application", ariaLabel: "The arrow keys choose a part" });
      cells.forEach((own, row) => own.forEach((cell, column) => (cell.onclick = () => pick(row, column))));
      holder.onkeydown = (event) => {
        if (!STEPS[event.key]) return;
        event.preventDefault();
        event.stopPropagation(); // a notebook would go to another cell
        pick(chosen[0] + STEPS[event.key][0], chosen[1] + STEPS[event.key][1]);
      };
    }
    return choose;
  }

  function drawMap(parent, rows, names, paint) {
    const holder = add(parent, "div", "map"), count = rows[0].length;
    holder.style.gridTemplateColumns = `max-content repeat(${count}, minmax(8px, 1fr))`;
    const cells = rows.map((row, index) => {
      add(holder, "div", "name", names[index]);
      return row.map((value) => {
        const cell = add(holder, "div", "cell");
        cell.title = signed(value);
        paint(cell, value);
        return cell;
      });
    });
    add(holder, "div", "name", "Layer");
    rows[0].forEach((_, layer) => add(holder, "div", "tick", count <= 12 || layer % 5 === 0 ? layer : ""));
    return { holder, cells };
  }

  function drawPair(part, maps, names) {
    const pair = add(part, "div", "pair");
    return maps.map(({ rows, top }, kind) => {
      const side = add(pair, "div", kind ? "direct" : "total");
      colourBar(side, KINDS[kind], top);
      return drawMap(side, rows, names, (cell, value) => shade(cell, value, top));
    });
  }

  const both = (maps, row, layer) => `total effect ${signed(maps[0].rows[row][layer])}, direct effect ${signed(maps[1].rows[row][layer])}.`;

  function showWords({ rows: [effects], top }) {
    const part = section("words", "The prompt", "A long text goes by sentences, and its strongest two by words.");
    colourBar(part, KINDS[0], top);
    const holder = add(part, "div", "prompt");
    const cells = stretches.map(([start, stop], place) => {
      add(holder, "span", "fixed", joined(stretches[place - 1]?.[1] ?? 0, start));
      const [, space, text] = joined(start, stop).match(/^( ?)(.+)$/s) ?? []; // a space would stay on the line before
      holder.append(space ?? "");
      const cell = add(holder, "span", "stretch", text);
      cell.title = signed(effects[place]);
      shade(cell, effects[place], top);
      return cell;
    });
    add(holder, "span", "fixed", joined(stretches.at(-1)?.[1] ?? 0, answerStart));
    if (!cells.length) return;
    const sizes = effects.map(Math.abs), strongest = sizes.indexOf(Math.max(...sizes));
    const tell = (readout, _, place) => readout.append(`Deleting ${quoted(cells[place].textContent)}: ${signed(effects[place])}.`);
    choosable(part, [{ holder, cells: [cells] }], tell)(0, strongest);
    holder.scrollTop = cells[strongest].offsetTop - holder.clientHeight / 2;
  }

  // The text that a head could read, up to `end`, with its share of attention on each token that has much of it.
  function drawLooks(parent, looks, end) {
    let done = 0;
    for (const [at, percent] of [...looks.toSorted(([a], [b]) => a - b), [end]]) {
      const isLong = at - done > 3 * AROUND;
      parent.append(isLong ? `${joined(done, done + AROUND)} … ${joined(at - AROUND, at)}` : joined(done, at));
      if (!percent) return;
      const mark = add(parent, "mark", "", pieces[at].replaceAll("\n", "↵"));
      mark.style.setProperty("--share", percent / 100);
      add(mark, "sub", "", `${percent}%`);
      done = at + 1;
    }
  }

  function showHeads({ heads, looks, strongest }, index) {
    const part = section("heads", "Heads", "Choose one to see where it looks.");
    const grids = drawPair(part, heads, heads[0].rows.map((_, head) => `Head ${head}`));
    const buttons = add(part, "p", "strongest", "Strongest: ");
    const choose = choosable(part, grids, (readout, head, layer) => {
      if (heads[0].rows[head][layer] === null) return readout.append(`Layer ${layer} has no heads.`);
      readout.append(`Head ${layer}.${head}: ${both(heads, head, layer)}`);
      if (!looks[head][layer].length) return readout.append(" No token has much of its attention.");
      readout.append(" It looks most at:");
      drawLooks(add(readout, "div", "looks"), looks[head][layer], answerStart + index);
    });
    for (const [head, layer] of strongest) {
      add(buttons, "button", "", `${layer}.${head}: ${signed(heads[0].rows[head][layer])}`).onclick = () => choose(head, layer);
    }
    choose(...strongest[0]);
  }

  function showLayers(maps) {
    const part = section("layers", "Layers", "Layer 0's MLP acts as part of the embedding, and does not set the scale.");
    const tell = (readout, row, layer) => readout.append(`Layer ${layer}, ${layerRows[row].replace(", ", " over the ")}: ${both(maps, row, layer)}`);
    choosable(part, drawPair(part, maps, layerRows), tell)(layerRows.length - 1, maps[0].rows[0].length - 1);
  }

  function showLens({ text, lens, lensTokens }) {
    const part = section("lens", lensName, "The token's probability after each layer, from white for 0 to black for 1.");
    const grid = drawMap(part, [lens], [""], (cell, chance) => (cell.style.background = `rgba(0, 0, 0, ${chance})`));
    const likeliest = add(part, "p", "key", "The likeliest token, from each layer on: ");
    lensTokens.forEach((own, layer) => {
      if (own !== lensTokens[layer - 1]) add(likeliest, own === text ? "b" : "span", "turn", `${layer}\u00a0${quoted(own)}`).after(" ");
    });
    const tell = (readout, _, layer) =>
      readout.append(`After layer ${layer} it has ${(100 * lens[layer]).toFixed(1)}%, and the likeliest is ${quoted(lensTokens[layer])}.`);
    choosable(part, [grid], tell)(0, lens.length - 1);
  }

  function show(index) {
    const token = tokens[index];
    buttons.forEach((button, place) => (button.ariaPressed = place === index));
    one(".facts").textContent = token.facts;
    one(".maps").replaceChildren();
    showWords(token.words);
    if (token.strongest.length) showHeads(token, index);
    showLayers(token.layers);
    showLens(token);
  }

  one(".answer").replaceChildren();
  add(add(one(".answer"), "h3", "", "The answer"), "small", "", "Choose a token. The bar under it is its probability.");
  const buttons = tokens.map(({ text, probability }, index) => {
    const button = add(one(".answer"), "button", "token", text.replaceAll("\n", "↵") || "…");
    button.style.setProperty("--probability", `${100 * probability}%`);
    button.onclick = () => show(index);
    return button;
  });
  shade(one(".negative"), -0.5, 1);
  shade(one(".positive"), 0.5, 1);
  show(explained);
}
