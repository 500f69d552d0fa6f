// Plain lines: the loss, the memory of a run that has only a summary, and what grows.

function drawSeries(id, values, { unit, axis, format, rule }) {
  const parent = d3.select(id).text("");
  const known = values.filter(Number.isFinite);
  if (parent.empty() || !known.length) return;
  const { width, height, xAxis, yAxis, marks, pointer, hovered } = makePlot(parent, 200, `A line by ${unit}`);
  const x = d3.scaleLinear([1, Math.max(2, values.length)], [0, width]);
  const top = Math.max(d3.max(known), rule <= 4 * d3.max(known) ? rule : 0);
  const y = d3.scaleLinear([Math.min(0, d3.min(known)), 1.08 * top || 1], [height, 0]);
  const ticks = x.ticks(width / 110).filter(Number.isInteger);
  xAxis.call(d3.axisBottom(x).tickValues(ticks).tickFormat(count).tickSize(4));
  yAxis.call(axis(y, 5).tickSize(-width).tickPadding(6));

  // The mean of the values in each column of pixels.
  const columns = d3.rollups(values.keys(), (all) => d3.mean(all, (at) => values[at]), (at) => Math.round(x(at + 1)));
  const line = d3.line(([column]) => column, ([, mean]) => y(mean)).defined(([, mean]) => Number.isFinite(mean));
  marks.append("path").attr("class", "series").attr("d", line(columns));
  if (rule && rule <= top) marks.append("path").attr("class", "limit").attr("d", `M0,${y(rule)}h${width}`);
  pointer
    .on("pointermove", (event) => {
      const at = Math.min(values.length, Math.round(x.invert(d3.pointer(event)[0])));
      hovered.attr("d", `M${x(at)},0v${height}`);
      showTip(event, [Number.isFinite(values[at - 1]) ? format(values[at - 1]) : "Not finite", `${unit} ${count(at)}`]);
    })
    .on("pointerleave", () => {
      hovered.attr("d", null);
      hideTip();
    });
}

function drawSparks(growth) {
  const sparks = d3.selectAll(".spark").data(growth).text("");
  sparks.append("path").attr("d", (levels) => {
    const y = d3.scaleLinear([0, d3.max(levels)], [21, 1]);
    return d3.line((_, at) => (139 * at) / (levels.length - 1), y)(levels);
  });
}
