// A figure is laid out at its printed size, and enlarged as a whole to fill its place. A narrower place scrolls.
for (const holder of document.querySelectorAll(".plot")) {
  const TOOLBAR = 18; // the strip above a figure, which keeps the toolbar off its legend
  const figures = JSON.parse(holder.querySelector("script").textContent);
  const { data, layout } = figures.find(({ layout }) => layout.width <= holder.clientWidth) ?? figures.at(-1);
  const drawing = holder.appendChild(document.createElement("div"));
  drawing.style.width = `${layout.width}px`;
  const fit = () => {
    const scale = Math.max(1, holder.clientWidth / layout.width);
    drawing.style.transform = `scale(${scale})`;
    drawing.style.margin = `${TOOLBAR * scale}px 0 ${layout.height * (scale - 1)}px`;
  };
  fit();
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(holder);
  // A finger scrolls the page, and a tap shows a value. Only a mouse zooms.
  const hasTouch = navigator.maxTouchPoints > 0;
  Plotly.newPlot(drawing, data, hasTouch ? { ...layout, dragmode: false } : layout, {
    displaylogo: false,
    modeBarButtons: [hasTouch ? ["toImage"] : ["toImage", "zoom2d", "pan2d", "resetScale2d"]],
    toImageButtonOptions: { format: "svg", filename: holder.dataset.name },
  });
}
