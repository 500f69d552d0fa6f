// Timelines and address maps of tracks, which zoom together.

const FATES = {
  kept: "Kept",
  dropped: "Dropped",
  recomputed: "Recomputed",
  offloaded: "Offloaded",
  prefetched: "Prefetched",
  other: "Arguments and temporaries",
};

function makePalette(roles, by) {
  const names = by === "fate" ? FATES : roles;
  const keys = Object.keys(names);
  const colours = Object.fromEntries(keys.map((key) => [key, colourOf(key)]));
  return { names, keys, colours, keyOf: (label) => (label[by] in names ? label[by] : "other") };
}

function describeLabel(label, palette) {
  const key = palette.keyOf(label);
  return [
    { text: [palette.names[key], key !== label.fate && label.fate].filter(Boolean).join(", "), dot: key },
    label.scope && `in ${label.scope}`,
    { text: label.name, code: true },
    label.line && `${label.line.place} in ${label.line.name}`,
    label.line && { text: label.line.text, code: true },
  ];
}

// The horizontal axis of some charts. `positions` has each moment's place on it, and then its end.
class View {
  constructor(positions, formatTick, describeMoment) {
    Object.assign(this, { positions, formatTick, describeMoment, charts: [], chosen: null });
    this.whole = [positions[0], positions.at(-1)];
    this.transform = d3.zoomIdentity;
  }

  add(chart) {
    const { width, height, pointer } = chart.plot;
    const extent = [[0, 0], [width, height]];
    this.width = width;
    this.zoom ??= d3
      .zoom()
      .scaleExtent([1, 1e9])
      .extent(extent)
      .translateExtent(extent)
      .on("zoom", ({ transform }) => this.moveTo(transform));
    const columnOf = (event) => Math.max(0, Math.min(width - 1, Math.floor(d3.pointer(event)[0])));
    pointer
      .call(this.zoom)
      .on("dblclick.zoom", () => this.show())
      .on("click", (event) => this.onClick?.(chart.track, chart.moments[columnOf(event)]))
      .on("pointermove", (event) => {
        const column = columnOf(event);
        for (const { plot } of this.charts) plot.hovered.attr("d", `M${column + 0.5},0v${plot.height}`);
        showTip(event, chart.describe(column, d3.pointer(event)[1]));
      })
      .on("pointerleave", () => {
        for (const { plot } of this.charts) plot.hovered.attr("d", null);
        hideTip();
      });
    this.charts.push(chart);
    return chart;
  }

  moveTo(transform) {
    this.transform = transform;
    for (const { plot } of this.charts) plot.pointer.property("__zoom", transform);
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.draw());
  }

  // From one moment to another, or else all of them.
  show(first = 0, last = this.positions.length) {
    const x = d3.scaleLinear(this.whole, [0, this.width]);
    const [left, right] = [Math.max(0, first), last + 1].map((at) => x(this.positions[at] ?? this.whole[1]));
    this.moveTo(d3.zoomIdentity.scale(this.width / Math.max(1e-6, right - left)).translate(-left, 0));
  }

  momentAt(position) {
    return d3.bisectRight(this.positions, position, 1, this.positions.length - 1) - 1;
  }

  columnOf(moment) {
    const at = Math.max(0, moment);
    return this.x((this.positions[at] + this.positions[at + 1]) / 2);
  }

  draw() {
    this.x = this.transform.rescaleX(d3.scaleLinear(this.whole, [0, this.width]));
    const edges = d3
      .range(this.width + 1)
      .map((column) => this.momentAt(this.x.invert(column)));
    for (const chart of this.charts) {
      const { context, width, height, marks, xAxis } = chart.plot;
      context.clearRect(0, 0, width, height);
      marks.text("");
      chart.moments = chart.track.sample(edges);
      chart.draw(this);
      if (chart.hasAxis) xAxis.call(d3.axisBottom(this.x).ticks(width / 110).tickFormat(this.formatTick).tickSize(4));
      const column = this.chosen?.track === chart.track ? this.columnOf(this.chosen.moment) : -1;
      if (column >= 0 && column <= width) {
        marks.append("path").attr("class", "chosen").attr("d", `M${column},0v${height}`);
      }
    }
  }
}

// A level that changes at some moments, at one of them.
function levelAt([moments, values], moment) {
  return values[Math.max(0, d3.bisectRight(moments, moment) - 1)] ?? 0;
}

class Timeline {
  constructor(parent, tier, { height, palette, hasAxis, budget, waits, refusals }) {
    Object.assign(this, { tier, track: tier.track, palette, hasAxis, budget, waits, refusals });
    this.plot = makePlot(parent, height, `Live bytes in ${tier.name}`, hasAxis ? undefined : 8);
  }

  draw(view) {
    const { context, width, height, yAxis } = this.plot;
    const { moments, tier, palette } = this;
    const most = d3.max(moments, (moment) => this.track.live[moment]) || 1;
    // A limit is in whole pages.
    const isBudget = (limit) => limit <= this.budget && limit > 0.98 * this.budget;
    // A level far above the live bytes would flatten them.
    const levels = [
      ["reserved", "reserved", tier.reserved],
      ["limit", "limit", tier.limit],
      ["limit", "budget", this.budget && !tier.limit[1].some(isBudget) && [[0], [this.budget]]],
    ]
      .filter(([, , level]) => level)
      .map(([style, name, level]) => [style, name, Array.from(moments, (at) => levelAt(level, at))])
      .filter(([, , values]) => d3.max(values) > 0 && d3.max(values) <= (this.refusals?.length ? 8 : 2.5) * most);
    const top = Math.max(most, ...levels.map(([, , values]) => d3.max(values)));
    const y = d3.scaleLinear([0, top * (1 + 18 / height)], [height, 0]);
    yAxis.call(bytesAxis(y, height / 45).tickSize(-width).tickPadding(6));

    this.view = view;
    this.layers = this.track.layers(moments, palette.keys, palette.keyOf);
    const below = new Float64Array(width);
    this.layers.forEach((layer, key) => {
      const area = d3.area((_, column) => column, (bytes) => y(bytes), (bytes, column) => y(bytes + layer[Math.min(column, width - 1)]));
      context.beginPath();
      area.curve(d3.curveStepAfter).context(context)([...below, below.at(-1)]);
      context.fillStyle = palette.colours[palette.keys[key]];
      context.fill();
      below.forEach((_, column) => (below[column] += layer[column]));
    });

    this.note(tier.name, 4, 11);
    levels.forEach(([style, name, values], number) => {
      const line = d3.line((_, column) => column, y).defined((value) => value > 0);
      this.plot.marks.append("path").attr("class", style).attr("d", line.curve(d3.curveStepAfter)(values));
      this.note(`${name} ${formatSize(values.at(-1))}`, width - 4 - 125 * number, y(values.at(-1)) - 4, style, "end");
    });
    this.drawMarks(view);
  }

  drawMarks(view) {
    const { width, height, marks } = this.plot;
    const columns = (moments) => new Set(moments.map((at) => Math.round(view.columnOf(at))).filter((x) => x >= 0 && x <= width));
    const path = (moments, shape) => [...columns(moments)].map((x) => `M${x},${shape}`).join("");
    marks.append("path").attr("class", "wait").attr("d", path(this.waits?.[0] ?? [], `${height}v5`));
    marks.append("path").attr("class", "limit").attr("d", path(this.refusals ?? [], `0v${height}`));
    for (const x of [...columns(this.refusals ?? [])].slice(-1)) this.note("refused", x - 4, height - 6, "limit", "end");
  }

  note(text, x, y, style = "", anchor = "start") {
    const note = this.plot.marks.append("text").attr("class", `note ${style}`).text(text);
    note.attr("x", x).attr("y", y).attr("text-anchor", anchor);
  }

  describe(column) {
    const { tier, palette, view } = this;
    const moment = this.moments[column];
    const [at, seconds] = this.waits ?? [[], []];
    const waited = d3.sum(seconds, (time, wait) => (Math.abs(view.columnOf(at[wait]) - column) < 3 ? time : 0));
    const level = (name, text) => tier[name] && levelAt(tier[name], moment) && `${formatSize(levelAt(tier[name], moment))} ${text}`;
    return [
      `${formatSize(this.track.live[moment])} live, ${view.describeMoment(moment)}`,
      ...palette.keys
        .map((key, number) => [key, this.layers[number][column]])
        .filter(([, bytes]) => bytes > 0)
        .reverse()
        .map(([key, bytes]) => ({ text: `${palette.names[key]}: ${formatSize(bytes)}`, dot: key })),
      level("reserved", "reserved"),
      level("outside", "outside the pool"),
      waited && `Compute waited ${formatSeconds(waited)} for copies`,
    ];
  }
}

class AddressMap {
  constructor(parent, track, { height, palette }) {
    Object.assign(this, { track, palette, hasAxis: true });
    this.plot = makePlot(parent, height, "Blocks by address");
  }

  draw(view) {
    const { context, width, height, yAxis } = this.plot;
    const { blocks, tags } = this.track;
    let top = 1;
    this.track.eachIn(this.moments, (block) => (top = Math.max(top, blocks.address[block] + blocks.size[block])));
    this.view = view;
    this.y = d3.scaleLinear([0, top], [height, 0]);
    yAxis.call(bytesAxis(this.y, height / 45).tickSize(-width).tickPadding(6));

    // Blocks come in the order of their births, so one number for each row of pixels says how far
    // it is painted. That bounds the work for blocks thinner than a pixel.
    const painted = new Int32Array(height + 1);
    const rowsPerByte = height / top;
    this.track.eachIn(this.moments, (block, first, end) => {
      for (const part of tags[blocks.tag[block]]) {
        const low = (blocks.address[block] + part.offset) * rowsPerByte;
        const rows = (part.size ?? blocks.size[block]) * rowsPerByte;
        const row = Math.floor(low);
        if (rows < 1 && painted[row] >= end) continue;
        const left = rows < 1 ? Math.max(first, painted[row]) : first;
        if (rows < 1) painted[row] = end;
        context.fillStyle = this.palette.colours[this.palette.keyOf(part.label)];
        context.globalAlpha = part.isIdle ? 0.45 : 1;
        const thickness = rows > 3 ? rows - 0.6 : Math.max(1, rows);
        context.fillRect(left, height - low - thickness, end - left - (end - left > 4 ? 0.6 : 0), thickness);
      }
    });
  }

  describe(column, row) {
    const moment = this.moments[column];
    const found = this.track.find(moment, this.y.invert(row), this.y.invert(this.plot.height - 1.5));
    if (!found) return [`Free, ${this.view.describeMoment(moment)}`];
    const { block, part } = found;
    const { size, born, died } = this.track.blocks;
    const end = died[block] < this.track.live.length ? this.view.describeMoment(died[block]) : "never";
    return [
      `${formatSize(part.size ?? size[block])}: ${part.label.op} ${part.label.shape}`,
      ...describeLabel(part.label, this.palette),
      part.size && part.size < size[block] && `Part of a block of ${formatSize(size[block])}`,
      part.isIdle && "A hole when that block is at its fullest",
      `Taken ${this.view.describeMoment(born[block])}, freed ${end}`,
    ];
  }
}
