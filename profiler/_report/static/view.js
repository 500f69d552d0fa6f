// The horizontal axis that some charts share: how far it is zoomed, and which moment is chosen.

const MOST_ZOOM = 1e9;
const PIXELS_PER_TICK = 110;

class View {
  // `positions` has where each moment starts on the axis, and then where the last one ends.
  // `ticks` is given this view. `onChoose` is called after the user has chosen a moment.
  // `controls` holds the buttons that zoom.
  constructor({ positions, ticks, describeMoment, chosen, onChoose, controls }) {
    Object.assign(this, { positions, ticks, describeMoment, chosen, onChoose, controls, charts: [] });
    this.whole = [positions[0], positions.at(-1)];
    this.range = this.whole;
    controls.select(".zoom-in").on("click", () => this.zoomAtChosen(2));
    controls.select(".zoom-out").on("click", () => this.zoomAtChosen(1 / 2));
    controls.select(".zoom-all").on("click", () => this.moveTo(...this.whole));
  }

  get isZoomed() {
    return this.range[0] > this.whole[0] || this.range[1] < this.whole[1];
  }

  add(chart) {
    this.width = chart.plot.width;
    this.charts.push(chart);
    // The keyboard's height in the chart.
    let row = chart.plot.height - 1;
    const showChosen = () => this.point(chart, this.columnShowing(chart, this.chosen.moment), row);
    const after = (action) => (times) => {
      action(times);
      this.draw();
      showChosen();
    };
    const climb = (direction) => (times) => {
      const column = this.columnShowing(chart, this.chosen.moment);
      for (let step = 0; step < times; step++) row = chart.nextRow(column, row, direction);
    };
    const [zoomIn, zoomOut] = [2, 1 / 2].map((factor) => after(() => this.zoomAtChosen(factor)));
    listen(chart.plot, {
      point: (column, at) => this.point(chart, column, at),
      choose: (column, at) => {
        row = at;
        this.choose(chart.track, chart.moments[column]);
        this.point(chart, column, at);
      },
      leave: () => this.charts.forEach(({ plot }) => plot.hovered.attr("d", null)),
      focus: showChosen,
      pan: (pixels) => this.pan(pixels),
      zoom: (factor, column) => this.zoom(factor, column),
      keys: {
        ArrowLeft: after((times) => this.advance(chart, -times)),
        ArrowRight: after((times) => this.advance(chart, times)),
        ...(chart.nextRow && { ArrowUp: after(climb(1)), ArrowDown: after(climb(-1)) }),
        Home: after(() => this.choose(chart.track, chart.moments[0])),
        End: after(() => this.choose(chart.track, chart.moments.at(-1))),
        Enter: after(() => this.choose(chart.track, this.chosen.moment)),
        "+": zoomIn,
        "=": zoomIn,
        "-": zoomOut,
        0: after(() => this.moveTo(...this.whole)),
      },
    });
    chart.plot.pointer.on("dblclick", () => this.moveTo(...this.whole));
  }

  point(chart, column, row) {
    for (const { plot } of this.charts) {
      const across = plot === chart.plot && chart.nextRow ? `M${column - 5},${row}h11` : "";
      plot.hovered.attr("d", `M${column + 0.5},0v${plot.height}${across}`);
    }
    showTipIn(chart.plot, column, row, chart.describe(column, row));
  }

  choose(track, moment) {
    this.chosen = { track, moment };
    this.draw();
    this.onChoose?.(this.chosen);
  }

  // Chooses the moment so many further among those that the chart shows. At an edge, it pans first.
  advance(chart, steps) {
    const direction = Math.sign(steps);
    const further = () => {
      const shown = [...new Set(chart.moments)].filter((moment) => direction * (moment - this.chosen.moment) > 0);
      return direction > 0 ? shown : shown.reverse();
    };
    if (!further().length) {
      this.reveal(clamp(this.chosen.moment + direction, 0, this.positions.length - 2));
      this.draw();
    }
    this.choose(chart.track, further().slice(0, Math.abs(steps)).at(-1) ?? this.chosen.moment);
  }

  // Shows that part of the axis, or the nearest of the same length that there is.
  moveTo(left, right) {
    const [start, end] = this.whole;
    const length = Math.max(right - left, (end - start) / MOST_ZOOM);
    const from = clamp(left, start, end - length);
    this.range = length >= end - start ? this.whole : [from, from + length];
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.draw());
  }

  // From one moment to another, with both.
  show(first, last) {
    const at = (moment) => this.positions[clamp(moment, 0, this.positions.length - 1)];
    this.moveTo(at(first), at(last + 1));
  }

  // Puts that moment in the middle.
  reveal(moment) {
    const half = (this.range[1] - this.range[0]) / 2;
    this.moveTo(this.middleOf(moment) - half, this.middleOf(moment) + half);
  }

  pan(pixels) {
    const shift = (pixels / this.width) * (this.range[1] - this.range[0]);
    this.moveTo(this.range[0] - shift, this.range[1] - shift);
    return this.isZoomed;
  }

  // What is at that column stays there.
  zoom(factor, column) {
    const fixed = this.x.invert(column);
    this.moveTo(...this.range.map((edge) => fixed + (edge - fixed) / factor));
  }

  zoomAtChosen(factor) {
    const column = this.columnOf(this.chosen.moment);
    this.zoom(factor, column >= 0 && column <= this.width ? column : this.width / 2);
  }

  // From a position to a column of pixels.
  get x() {
    if (this.scale?.range !== this.range) this.scale = { range: this.range, x: d3.scaleLinear(this.range, [0, this.width]) };
    return this.scale.x;
  }

  momentAt(position) {
    return d3.bisectRight(this.positions, position, 1, this.positions.length - 1) - 1;
  }

  // A moment and a half stands for the edge between that one and the next.
  middleOf(moment) {
    const at = Math.max(0, moment);
    return (this.positions[Math.ceil(at)] + this.positions[Math.floor(at) + 1]) / 2;
  }

  columnOf(moment) {
    return this.x(this.middleOf(moment));
  }

  // A column in which that chart shows that moment, or else the nearest to where it would be.
  columnShowing(chart, moment) {
    const [first, end] = [d3.bisectLeft(chart.moments, moment), d3.bisectRight(chart.moments, moment)];
    const column = Math.floor(this.columnOf(moment));
    return first < end ? clamp(column, first, end - 1) : clamp(column, 0, this.width - 1);
  }

  draw() {
    cancelAnimationFrame(this.frame);
    const edges = d3.range(this.width + 1).map((column) => this.momentAt(this.x.invert(column)));
    const column = this.columnOf(this.chosen.moment);
    for (const chart of this.charts) {
      const { context, width, height, marks, box } = chart.plot;
      context.clearRect(0, 0, width, height);
      marks.text("");
      box.classed("zoomed", this.isZoomed);
      chart.moments = chart.track.sample(edges);
      chart.draw(this);
      if (chart.hasAxis) drawTicks(chart.plot, this.ticks(this));
      if (this.chosen.track === chart.track && column >= 0 && column <= width) {
        marks.insert("path", ":first-child").attr("class", "chosen").attr("d", `M${column},0v${height}`);
      }
    }
    // Not `disabled`, which would take the keyboard's focus from a button that was just pressed.
    this.controls.selectAll(".zoom-out, .zoom-all").attr("aria-disabled", !this.isZoomed);
  }
}

// Each kind of axis has a function that gives its ticks, as a column and a text for each.

function operationTicks({ x, width }) {
  const operations = x.ticks(Math.max(2, width / PIXELS_PER_TICK)).filter(Number.isInteger);
  return operations.map((operation) => [x(operation), count(operation)]);
}

function clockTicks({ x, width }) {
  const wanted = Math.max(2, width / PIXELS_PER_TICK - 1);
  const decimals = d3.precisionFixed(d3.tickStep(...x.domain(), wanted));
  return x.ticks(wanted).map((seconds) => [x(seconds), formatTime(seconds, decimals)]);
}

// Time runs unevenly along this axis. So ticks stand where moments start, with as many decimals as
// it takes to tell them apart.
function activityTicks(view, seconds) {
  const moments = [];
  for (let column = 0; column < view.width; column++) {
    const moment = view.momentAt(view.x.invert(column));
    const start = view.x(view.positions[moment]);
    const previous = moments.at(-1);
    const isApart = previous === undefined || start - view.x(view.positions[previous]) >= PIXELS_PER_TICK;
    if (start >= 0 && isApart && seconds[moment] !== seconds[previous]) moments.push(moment);
  }
  const texts = (decimals) => moments.map((moment) => formatTime(seconds[moment], decimals));
  const decimals = [2, 3, 4, 5].find((decimals) => new Set(texts(decimals)).size === moments.length) ?? 6;
  return texts(decimals).map((text, tick) => [view.x(view.positions[moments[tick]]), text]);
}
