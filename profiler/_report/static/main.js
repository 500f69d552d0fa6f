// Puts the charts in their places, and draws them again when a choice, the theme or the width changes.

const data = await loadData();
const mainTier = data.peak && data.tiers[data.peak[0]];
const peak = data.peak && { track: mainTier.track, moment: data.peak[1] };
let memory, inside;

function currentPalette() {
  return makePalette(data.roles, checked("colour") ?? "role");
}

function describeMoment(moment) {
  return [data.steps.describe(moment), `at ${formatTime(data.seconds[moment])}`].filter(Boolean).join(", ");
}

// It names only the colours that some of these tracks have.
function drawLegend(id, palette, tracks, marks = []) {
  const tags = new Set(tracks.map((track) => track.tags));
  const used = new Set([...tags].flat(2).map((part) => palette.keyOf(part.label)));
  const colours = palette.keys.filter((key) => used.has(key)).map((key) => [`dot ${key}`, palette.names[key]]);
  const legend = d3.select(id).text("");
  for (const [style, name] of [...colours, ...marks.filter(Boolean)]) {
    const entry = legend.append("span");
    entry.append("i").attr("class", style);
    entry.append("span").text(name);
  }
}

function memoryAxis() {
  if (checked("axis") !== "time") return { positions: data.activity, ticks: (view) => activityTicks(view, data.seconds) };
  const positions = new Float64Array(data.seconds.length + 1).fill(1.001 * data.seconds.at(-1) + 1e-6);
  positions.set(data.seconds);
  return { positions, ticks: clockTicks };
}

function drawMemory() {
  const palette = currentPalette();
  drawLegend("#legend", palette, [mainTier.track], [
    data.waits[0].length && ["mark wait", "Compute waits for a copy"],
    data.gaps.length && ["mark gap", "A gap in the recording"],
  ]);

  const earlier = memory;
  const chosen = earlier?.chosen ?? peak;
  memory = new View({ ...memoryAxis(), describeMoment, chosen, onChoose: drawFlame, controls: d3.select("#memory") });
  const timelines = d3.select("#timelines").text("");
  const { budget, waits, gaps, steps } = data;
  const others = data.tiers.filter((tier) => tier !== mainTier);
  memory.add(new Timeline(timelines, mainTier, { height: 190, palette, budget, waits, gaps, steps, hasAxis: !others.length }));
  for (const tier of others) {
    memory.add(new Timeline(timelines, tier, { height: 70, palette, gaps, hasAxis: tier === others.at(-1) }));
  }
  const { track } = data.tiers[d3.select("#map-tier").property("value")];
  memory.add(new AddressMap(d3.select("#address-map").text(""), track, { height: 190, palette }));
  if (earlier?.positions === memory.positions) memory.moveTo(...earlier.range);
  else if (earlier?.isZoomed) memory.show(...earlier.range.map((position) => earlier.momentAt(position)));
  memory.draw();
}

function drawFlame() {
  const { track, moment } = memory.chosen;
  const isPeak = track === peak.track && track.live[moment] === track.live[peak.moment];
  const { name } = data.tiers.find((tier) => tier.track === track);
  d3.select("#flame-title").text(`Flame graph of ${isPeak ? "the peak" : name}`);
  // Several events may share a microsecond.
  d3.select("#flame-moment").text(`${describeMoment(moment)}, event ${count(moment + 1)}`);
  new Flame(track.holdings(moment), currentPalette(), checked("flame"));
}

function drawInside() {
  const { track, fullest } = data.insides[d3.select("#inside-choice").property("value")];
  const parent = d3.select("#inside").text("");
  const palette = currentPalette();
  drawLegend("#inside-legend", palette, [track]);
  const earlier = inside?.chosen.track === track ? inside : undefined;
  inside = new View({
    positions: d3.range(track.live.length + 1),
    ticks: operationTicks,
    describeMoment: (moment) => `at operation ${count(moment)}`,
    chosen: earlier?.chosen ?? { track, moment: fullest },
    controls: d3.select("#insides"),
  });
  inside.add(new Timeline(parent, { name: "in use", track }, { height: 110, palette }));
  inside.add(new AddressMap(parent, track, { height: 220, palette }));
  if (earlier) inside.moveTo(...earlier.range);
  inside.draw();
}

function drawAll() {
  hideTip();
  if (peak) {
    drawMemory();
    drawFlame();
    if (data.insides.length) drawInside();
  }
  drawSparks(data.growth);
  const numbers = (scale, ticks) => d3.axisLeft(scale).ticks(ticks);
  drawSeries("#loss", Array.from(data.losses || []), { name: "Loss", unit: "step", axis: numbers, format: d3.format(".4~g") });
  const bytes = { name: "Live bytes", unit: "event", axis: bytesAxis, format: formatSize, rule: data.budget };
  drawSeries("#live-bytes", data.liveBytes ?? [], bytes);
}

function addOptions(id, names, value, onChange) {
  const select = d3.select(id).on("change", onChange);
  select.selectAll("option").data(names).join("option").attr("value", (_, at) => at).text((name) => name);
  return select.property("value", value);
}

if (peak) {
  const tiers = addOptions("#map-tier", data.tiers.map((tier) => tier.name), data.peak[0], drawMemory);
  tiers.attr("hidden", data.tiers.length > 1 ? null : "");
  addOptions("#inside-choice", data.insides.map(({ name, size }) => `${formatSize(size)}: ${name}`), 0, drawInside);
  d3.select("#insides").attr("hidden", data.insides.length ? null : "");
  d3.select("#last-step").on("click", () => memory.show(data.steps.firsts.at(-1) - 1, data.steps.lasts.at(-1) + 1));
  d3.select("#to-peak").on("click", () => {
    memory.show(peak.moment - 50, peak.moment + 50);
    memory.choose(peak.track, peak.moment);
  });
  d3.selectAll('[name="axis"], [name="colour"]').on("change", drawAll);
  d3.selectAll('[name="flame"]').on("change", drawFlame);
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
d3.select("#theme").on("click", () => {
  const { dataset } = document.documentElement;
  dataset.theme = (dataset.theme ? dataset.theme === "dark" : prefersDark.matches) ? "light" : "dark";
  drawAll();
});
prefersDark.addEventListener("change", drawAll);

drawAll();
// Only the width matters. A phone changes the height whenever its address bar slides away.
let drawnWidth = document.body.clientWidth;
new ResizeObserver(() => {
  if (drawnWidth === document.body.clientWidth) return;
  drawnWidth = document.body.clientWidth;
  requestAnimationFrame(drawAll);
}).observe(document.body);
document.body.dataset.drawn = "";
