// Plain lines: the loss, the memory of a run that has only a summary, and what grows.

function drawSeries(id, values, { name, unit, axis, format, rule }) {
  const parent = d3.select(id).text("");
  const known = values.filter(Number.isFinite);
  if (parent.empty() || !known.length) return;
  const plot = makePlot(parent, { height: 200, label: `${name} by ${unit}`, keys: `← → choose the ${unit}` });
  const { width, height, yAxis, marks, hovered } = plot;
  const x = d3.scaleLinear([1, Math.max(2, values.length)], [0, width]);
  const top = Math.max(d3.max(known), rule <= 4 * d3.max(known) ? rule : 0);
  const y = d3.scaleLinear([Math.min(0, d3.min(known)), 1.08 * top || 1], [height, 0]);
  drawTicks(plot, x.ticks(Math.max(2, width / 110)).filter(Number.isInteger).map((tick) => [x(tick), count(tick)]));
  yAxis.call(axis(y, 5).tickSize(-width).tickPadding(6));

  // The mean of the values in each column of pixels.
  const columns = d3.rollups(values.keys(), (all) => d3.mean(all, (at) => values[at]), (at) => Math.round(x(at + 1)));
  const line = d3.line(([column]) => column, ([, mean]) => y(mean)).defined(([, mean]) => Number.isFinite(mean));
  marks.append("path").attr("class", "series").attr("d", line(columns));
  if (rule && rule <= top) {
    marks.append("path").attr("class", "limit").attr("d", `M0,${y(rule)}h${width}`);
    const note = marks.append("text").attr("class", "note limit").text(`budget ${format(rule)}`);
    note.attr("x", width - 4).attr("y", y(rule) - 4).attr("text-anchor", "end");
  }

  let current = 1;
  function point(number, row) {
    current = clamp(number, 1, values.length);
    const value = values[current - 1];
    hovered.attr("d", `M${x(current)},0v${height}`);
    const rows = [Number.isFinite(value) ? format(value) : "Not finite", `${unit} ${count(current)}`];
    showTipIn(plot, x(current), row ?? y(value ?? 0), rows);
  }
  const pointAt = (column, row) => point(Math.round(x.invert(column)), row);
  listen(plot, {
    point: pointAt,
    choose: pointAt,
    leave: () => hovered.attr("d", null),
    focus: () => point(current),
    keys: {
      ArrowLeft: (times) => point(current - times),
      ArrowRight: (times) => point(current + times),
      Home: () => point(1),
      End: () => point(values.length),
    },
  });
}

function drawSparks(growth) {
  const sparks = d3.selectAll(".spark").data(growth).text("");
  sparks.append("path").attr("d", (levels) => {
    const y = d3.scaleLinear([0, d3.max(levels)], [21, 1]);
    return d3.line((_, at) => (139 * at) / (levels.length - 1), y)(levels);
  });
}
