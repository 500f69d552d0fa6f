// What all the charts share. Names from the recording reach the page only through `text`.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const MARGIN = { left: 66, right: 26, top: 8, bottom: 24 };
const count = d3.format(",");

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

function formatSeconds(seconds) {
  return seconds < 1 ? `${(1e3 * seconds).toFixed(2)} ms` : `${d3.format(",.3f")(seconds)} s`;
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

function chosen(name) {
  return document.querySelector(`[name="${name}"]:checked`)?.value;
}

// Each row is some text, or an object with `text`, and perhaps a `dot`'s class or `code`.
function showTip(event, rows) {
  const tip = d3.select("#tip").attr("hidden", null).text("");
  for (const row of rows.filter((row) => row && row.text !== "")) {
    const line = tip.append("div");
    if (row.dot) line.append("i").attr("class", `dot ${row.dot}`);
    line.append(row.code ? "code" : "span").text(row.text ?? row);
  }
  const { width, height } = tip.node().getBoundingClientRect();
  const fits = event.clientX + width + 30 < innerWidth;
  tip.style("left", `${Math.max(4, fits ? event.clientX + 16 : event.clientX - width - 16)}px`);
  tip.style("top", `${Math.max(4, Math.min(event.clientY + 12, innerHeight - height - 8))}px`);
}

function hideTip() {
  d3.select("#tip").attr("hidden", "");
}

// The SVG of a chart, with its origin at the plot's top left.
function makePlot(parent, height, label, bottom = MARGIN.bottom) {
  const box = parent.append("div").attr("class", "chart");
  const outer = { width: box.node().clientWidth, height: height + MARGIN.top + bottom };
  const width = Math.max(100, outer.width - MARGIN.left - MARGIN.right);
  box.style("height", `${outer.height}px`);
  const layer = () =>
    box
      .append("svg")
      .attr("width", outer.width)
      .attr("height", outer.height)
      .append("g")
      .attr("transform", `translate(${MARGIN.left},${MARGIN.top})`);
  box.attr("role", "img").attr("aria-label", label);
  const back = layer();
  const canvas = box
    .append("canvas")
    .attr("width", width * devicePixelRatio)
    .attr("height", height * devicePixelRatio)
    .style("width", `${width}px`)
    .style("height", `${height}px`)
    .style("left", `${MARGIN.left}px`)
    .style("top", `${MARGIN.top}px`);
  const context = canvas.node().getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const front = layer();
  return {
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
