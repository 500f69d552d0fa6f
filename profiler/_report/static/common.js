// What all the charts share. Names from the recording reach the page only through `text`.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const MARGIN = { left: 62, right: 4, top: 8, bottom: 24 };
const count = d3.format(",");
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

// `d3.cumsum` is too slow for a million values.
function runningSums(values, unit = 1) {
  const sums = new Float64Array(values.length);
  for (let at = 0, sum = 0; at < values.length; at++) sums[at] = (sum += values[at]) * unit;
  return sums;
}

function powerOf(bytes) {
  return Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
}

// As `format_size` in `_sizes.py`.
function formatSize(bytes) {
  const power = powerOf(bytes);
  const value = bytes / 1024 ** power;
  return `${d3.format(power ? (value < 10 ? ",.2f" : ",.1f") : ",.0f")(value)} ${UNITS[power]}`;
}

function formatDuration(seconds) {
  return seconds < 1 ? `${(1e3 * seconds).toFixed(2)} ms` : `${d3.format(",.3f")(seconds)} s`;
}

// Since the start of the run. The recording has microseconds.
function formatTime(seconds, decimals = 6) {
  return `${d3.format(`,.${decimals}f`)(seconds)} s`;
}

// Ticks at round numbers of a binary unit.
function bytesAxis(scale, ticks) {
  const power = powerOf(scale.domain()[1]);
  const unit = 1024 ** power;
  const values = d3.ticks(...scale.domain().map((bytes) => bytes / unit), ticks);
  return d3
    .axisLeft(scale)
    .tickValues(values.map((value) => value * unit))
    .tickFormat((bytes) => `${d3.format(",~f")(bytes / unit)} ${UNITS[power]}`);
}

// For a canvas, which knows neither variables nor the theme.
function colourOf(name) {
  const probe = d3.select("body").append("i").attr("class", name);
  const colour = getComputedStyle(probe.node()).backgroundColor;
  probe.remove();
  return colour;
}

function checked(name) {
  return document.querySelector(`[name="${name}"]:checked`)?.value;
}

// A canvas between two SVG layers, all with their origin at the plot's top left.
function makePlot(parent, { height, label, keys, top = MARGIN.top, bottom = MARGIN.bottom }) {
  const box = parent.append("div").attr("class", "chart");
  const outer = { width: box.node().clientWidth, height: height + top + bottom };
  const width = Math.max(100, outer.width - MARGIN.left - MARGIN.right);
  box.style("height", `${outer.height}px`);
  // Screen readers pass the arrow keys on only to an application.
  box.attr("tabindex", 0).attr("role", "application").attr("aria-roledescription", "chart");
  box.attr("aria-label", `${label}. ${keys}`).attr("aria-describedby", "tip");
  const layer = () =>
    box
      .append("svg")
      .attr("aria-hidden", true)
      .attr("width", outer.width)
      .attr("height", outer.height)
      .append("g")
      .attr("transform", `translate(${MARGIN.left},${top})`);
  const back = layer();
  const canvas = box
    .append("canvas")
    .attr("width", width * devicePixelRatio)
    .attr("height", height * devicePixelRatio)
    .style("width", `${width}px`)
    .style("height", `${height}px`)
    .style("left", `${MARGIN.left}px`)
    .style("top", `${top}px`);
  const context = canvas.node().getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const front = layer();
  box.append("div").attr("class", "keys").attr("aria-hidden", true).text(keys);
  return {
    box,
    width,
    height,
    context,
    yAxis: back.append("g"),
    xAxis: back.append("g").attr("class", "x").attr("transform", `translate(0,${height})`),
    marks: front.append("g"),
    hovered: front.append("path").attr("class", "hovered"),
    pointer: front.append("rect").attr("class", "pointer").attr("width", width).attr("height", height),
  };
}

// `ticks` has a column and a text for each. Those at the edges are aligned so that they stay whole.
function drawTicks({ xAxis, width }, ticks) {
  xAxis.text("");
  for (const [column, text] of ticks) {
    const tick = xAxis.append("g").attr("class", "tick").attr("transform", `translate(${column},0)`);
    tick.append("line").attr("y2", 4);
    const overhang = Math.max(0, column + 3.4 * text.length - width);
    tick.append("text").attr("x", -overhang).attr("y", 17).attr("text-anchor", "middle").text(text);
  }
}
