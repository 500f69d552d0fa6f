// The two charts of a track: its live bytes over time, and its blocks by address.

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

// The value at one moment of a level, such as the limit, that changes at some moments.
function levelAt([moments, values], moment) {
  return values[Math.max(0, d3.bisectRight(moments, moment) - 1)] ?? 0;
}

const VIEW_KEYS = "← → choose a moment, + − zoom, 0 shows all";
const STEP_BAND = 16;
const PIXELS_PER_STEP_NUMBER = 60;

class Timeline {
  // Beside its height and its palette, it may get any of `budget`, `waits`, `gaps` and `steps` to draw.
  constructor(parent, tier, { height, ...options }) {
    Object.assign(this, { tier, track: tier.track, ...options });
    const top = MARGIN.top + (this.steps?.numbers.length ? STEP_BAND : 0);
    const bottom = this.hasAxis ? MARGIN.bottom : 8;
    this.plot = makePlot(parent, { height, top, bottom, label: `Live bytes: ${tier.name}`, keys: VIEW_KEYS });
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
      .filter(([, , values]) => d3.max(values) > 0 && d3.max(values) <= (tier.refusals?.length ? 8 : 2.5) * most);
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

    let right = width - 4;
    for (const [style, name, values] of levels) {
      const line = d3.line((_, column) => column, y).defined((value) => value > 0);
      this.plot.marks.append("path").attr("class", style).attr("d", line.curve(d3.curveStepAfter)(values));
      const level = values.findLast((value) => value > 0);
      const note = this.note(`${name} ${formatSize(level)}`, right, y(level) - 4, style, "end");
      right -= note.node().getComputedTextLength() + 12;
    }
    const name = this.note(tier.name, 4, 11);
    if (name.node().getComputedTextLength() > right) name.attr("y", 30);
    this.drawMarks(view);
    if (this.steps?.numbers.length) this.drawSteps();
  }

  drawMarks(view) {
    const { width, height, marks } = this.plot;
    const mark = (style, moments = [], shape) => {
      const columns = moments.map((at) => Math.round(view.columnOf(at))).filter((x) => x >= 0 && x <= width);
      const distinct = [...new Set(columns)];
      if (distinct.length) marks.append("path").attr("class", style).attr("d", distinct.map((x) => `M${x},${shape}`).join(""));
      return distinct;
    };
    mark("wait", this.waits?.[0], `${height}v5`);
    mark("gap", this.gaps?.map((before) => before + 0.5), `0v${height}`);
    const refused = mark("limit", this.tier.refusals, `0v${height}`).at(-1);
    if (refused > 60) this.note("refused", refused - 4, height - 6, "limit", "end");
    else if (refused >= 0) this.note("refused", refused + 4, height - 6, "limit");
  }

  // A band above the plot, with a bar for each step and round numbers above some.
  drawSteps() {
    const band = this.plot.marks.append("g").attr("class", "steps").attr("transform", "translate(0,-6)");
    const numbers = Array.from(this.moments, (moment) => this.steps.numberAt(moment));
    const [first, last] = d3.extent(numbers.filter(Boolean));
    const stride = Math.max(1, d3.tickStep(first, last, numbers.length / PIXELS_PER_STEP_NUMBER) || 1);
    let [bars, labelledUpTo, start, lastMultiple] = ["", -Infinity, 0, -1];
    for (let end = 1; end <= numbers.length; end++) {
      if (numbers[end] === numbers[start]) continue;
      if (numbers[start]) {
        bars += `M${start},0H${end - (end - start > 3)}`;
        const text = `${labelledUpTo < 0 ? "step " : ""}${count(numbers[start])}`;
        const textWidth = 6.5 * text.length;
        const left = clamp((start + end - textWidth) / 2, 0, numbers.length - textWidth);
        const multiple = Math.floor(numbers[start] / stride);
        const isRound = multiple > lastMultiple;
        lastMultiple = multiple;
        if (isRound && left > labelledUpTo + 14) {
          band.append("text").attr("x", left + textWidth / 2).attr("y", -6).attr("text-anchor", "middle").text(text);
          labelledUpTo = left + textWidth;
        }
      }
      start = end;
    }
    band.append("path").attr("d", bars);
  }

  note(text, x, y, style = "", anchor = "start") {
    const note = this.plot.marks.append("text").attr("class", `note ${style}`).text(text);
    return note.attr("x", x).attr("y", y).attr("text-anchor", anchor);
  }

  // The rows of the tooltip at a column.
  describe(column) {
    const { tier, palette, view } = this;
    const moment = this.moments[column];
    const isNear = (at) => at === moment || Math.abs(view.columnOf(at) - column) < 3;
    const [waitMoments, waitSeconds] = this.waits ?? [[], []];
    const waited = d3.sum(waitSeconds, (seconds, wait) => (isNear(waitMoments[wait]) ? seconds : 0));
    const level = (name, text) => tier[name] && levelAt(tier[name], moment) && `${formatSize(levelAt(tier[name], moment))} ${text}`;
    return [
      `${formatSize(this.track.live[moment])} live`,
      { text: view.describeMoment(moment), quiet: true },
      ...palette.keys
        .map((key, number) => [key, this.layers[number][column]])
        .filter(([, bytes]) => bytes > 0)
        .reverse()
        .map(([key, bytes]) => ({ text: `${palette.names[key]}: ${formatSize(bytes)}`, dot: key })),
      level("reserved", "reserved"),
      level("outside", "outside the pool"),
      waited && `Compute waited ${formatDuration(waited)} for copies`,
      tier.refusals?.some(isNear) && "The next request was refused",
      this.gaps?.some(isNear) && "The recording has a gap after this",
    ];
  }
}

class AddressMap {
  constructor(parent, track, { height, palette }) {
    Object.assign(this, { track, palette, hasAxis: true });
    this.plot = makePlot(parent, { height, label: "Blocks by address", keys: `↑ ↓ choose a block, ${VIEW_KEYS}` });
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

  // The row of the next block above (1) or below (-1) that one.
  nextRow(column, row, direction) {
    const rows = this.track.middles(this.moments[column]).map(this.y);
    return (direction > 0 ? rows.find((other) => other < row) : rows.findLast((other) => other > row)) ?? row;
  }

  // The rows of the tooltip at a point.
  describe(column, row) {
    const moment = this.moments[column];
    const found = this.track.find(moment, this.y.invert(row), this.y.invert(this.plot.height - 1.5));
    if (!found) return ["Free", { text: this.view.describeMoment(moment), quiet: true }];
    const { block, part } = found;
    const { size, born, died } = this.track.blocks;
    const isFreed = died[block] < this.track.live.length;
    return [
      `${formatSize(part.size ?? size[block])}: ${part.label.op} ${part.label.shape}`,
      ...describeLabel(part.label, this.palette),
      part.size && part.size < size[block] && `Part of a block of ${formatSize(size[block])}`,
      part.isIdle && "A hole when that block is at its fullest",
      { text: `Taken ${this.view.describeMoment(born[block])}`, quiet: true },
      { text: isFreed ? `Freed ${this.view.describeMoment(died[block])}` : "Never freed", quiet: true },
    ];
  }
}
