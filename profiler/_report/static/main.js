// Puts the charts in their places, and draws them again when a choice, the theme or the width changes.

const data = await loadData();
let view;
let moment = data.peak && { track: data.tiers[data.peak[0]].track, moment: data.peak[1] };

function currentPalette() {
  return makePalette(data.roles, chosen("colour") ?? "role");
}

function drawMemory() {
  const palette = currentPalette();
  const legend = d3.select("#legend").text("");
  const entries = palette.keys.map((key) => [key, palette.names[key]]);
  for (const [key, name] of entries) {
    const entry = legend.append("span");
    entry.append("i").attr("class", `dot ${key}`);
    entry.append("span").text(name);
  }
  if (data.waits[0].length) legend.append("span").attr("class", "alarm").text("ǀ Compute waits for a copy");

  const shown = view?.transform.k > 1 && [view.charts[0].moments[0], view.charts[0].moments.at(-1)];
  const describe = (at) => `at ${formatSeconds(data.seconds[at])}`;
  if (chosen("axis") === "time") {
    const positions = new Float64Array(data.seconds.length + 1).fill(1.001 * data.seconds.at(-1) + 1e-6);
    positions.set(data.seconds);
    view = new View(positions, (tick) => `${d3.format(",.6~f")(tick)} s`, describe);
  } else {
    view = new View(data.activity, (tick) => formatSeconds(data.seconds[view.momentAt(tick)]), describe);
  }
  view.chosen = moment;
  view.onClick = choose;

  const timelines = d3.select("#timelines").text("");
  const main = data.tiers[data.peak[0]];
  for (const tier of [main, ...data.tiers.filter((tier) => tier !== main)]) {
    const { budget, waits, refusals } = tier === main ? data : {};
    view.add(new Timeline(timelines, tier, { height: tier === main ? 190 : 70, palette, budget, waits, refusals }));
  }
  const { track } = data.tiers[d3.select("#map-tier").property("value")];
  view.add(new AddressMap(d3.select("#address-map").text(""), track, { height: 190, palette }));
  view.draw();
  if (shown) view.show(...shown);
}

function choose(track, at) {
  view.chosen = moment = { track, moment: at };
  view.draw();
  drawMoment();
}

function drawMoment() {
  const tier = data.tiers.find(({ track }) => track === moment.track);
  const isPeak = tier === data.tiers[data.peak[0]] && tier.track.live[moment.moment] === tier.track.live[data.peak[1]];
  const when = isPeak ? "the peak" : `${tier.name} at ${formatSeconds(data.seconds[moment.moment])}`;
  d3.select("#flame-title").text(`Flame graph of ${when}`);
  drawFlame(moment.track.holdings(moment.moment), currentPalette());
}

function drawInside() {
  const { track, fullest } = data.insides[d3.select("#inside-choice").property("value")];
  const parent = d3.select("#inside").text("");
  const palette = currentPalette();
  const wholeTicks = (tick) => (Number.isInteger(tick) ? count(tick) : "");
  const inside = new View(d3.range(track.live.length + 1), wholeTicks, (at) => `at operation ${count(at)}`);
  inside.chosen = { track, moment: fullest };
  inside.add(new Timeline(parent, { name: "in use", track }, { height: 110, palette }));
  inside.add(new AddressMap(parent, track, { height: 220, palette }));
  inside.draw();
}

function drawAll() {
  if (data.peak) {
    drawMemory();
    drawMoment();
    if (data.insides.length) drawInside();
  }
  drawSparks(data.growth);
  const numbers = (scale, ticks) => d3.axisLeft(scale).ticks(ticks);
  drawSeries("#loss", Array.from(data.losses || []), { unit: "step", axis: numbers, format: d3.format(".4~g") });
  drawSeries("#live-bytes", data.liveBytes ?? [], { unit: "event", axis: bytesAxis, format: formatSize, rule: data.budget });
}

function addOptions(id, names, value, onChange) {
  const select = d3.select(id).on("change", onChange);
  select.selectAll("option").data(names).join("option").attr("value", (_, at) => at).text((name) => name);
  return select.property("value", value);
}

if (data.peak) {
  const tiers = addOptions("#map-tier", data.tiers.map((tier) => tier.name), data.peak[0], drawMemory);
  tiers.attr("hidden", data.tiers.length > 1 ? null : "");
  addOptions("#inside-choice", data.insides.map(({ name, size }) => `${formatSize(size)}: ${name}`), 0, drawInside);
  d3.select("#insides").attr("hidden", data.insides.length ? null : "");
  d3.select("#whole-run").on("click", () => view.show());
  d3.select("#last-step").on("click", () => view.show(data.lastStep[0] - 1, data.lastStep[1] + 1));
  d3.select("#to-peak").on("click", () => {
    choose(data.tiers[data.peak[0]].track, data.peak[1]);
    view.show(data.peak[1] - 50, data.peak[1] + 50);
  });
  d3.selectAll('[name="axis"], [name="colour"]').on("change", drawAll);
  d3.selectAll('[name="flame"]').on("change", drawMoment);
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
d3.select("#theme").on("click", () => {
  const { dataset } = document.documentElement;
  dataset.theme = (dataset.theme ? dataset.theme === "dark" : prefersDark.matches) ? "light" : "dark";
  drawAll();
});
prefersDark.addEventListener("change", drawAll);
addEventListener("resize", drawAll);
drawAll();
document.body.dataset.drawn = "";
