// Unpacks what `page_data.py` has packed.

const ARRAYS = { float32: Float32Array, float64: Float64Array, uint16: Uint16Array, uint32: Uint32Array };
// The most width that compiling and planning get on the axis, as a share of that of all else.
const TRIALS_SHARE = 0.2;

async function loadData() {
  const text = atob(document.getElementById("data").textContent);
  const packed = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) packed[at] = text.charCodeAt(at);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = await new Response(stream).arrayBuffer();

  let at = 4 + new DataView(bytes).getUint32(0, true);
  const data = JSON.parse(new TextDecoder().decode(bytes.slice(4, at)));
  const columns = {};
  for (const [name, type, length] of data.columns) {
    columns[name] = new ARRAYS[type](bytes.slice(at, (at += length * ARRAYS[type].BYTES_PER_ELEMENT)));
  }
  return data.peak ? { ...data, ...unpackRecording(data, columns) } : data;
}

function unpackRecording(data, columns) {
  const frames = data.frames.map(([place, name, text, isOwn]) => ({ place, name, text, isOwn }));
  const stacks = data.stacks.map((stack) => stack.map((number) => frames[number]));
  const labels = data.labels.map(([op, shape, scope, number, role, fate, name]) => {
    const stack = stacks[number];
    const line = stack.findLast((frame) => frame.isOwn) ?? stack.at(-1);
    return { op, shape, scope, stack, line, role, fate, name };
  });
  const tags = data.tags.map((parts) =>
    parts.map(([label, offset, size, isIdle]) => ({ label: labels[label], offset, size, isIdle })),
  );

  const seconds = runningSums(columns.microseconds, 1e-6);
  const born = runningSums(columns.born);
  const blocks = { ...columns, born, died: born.map((moment, block) => moment + columns.life[block]) };
  const tiers = data.tiers.map((tier, number) => {
    const indices = [];
    for (let block = 0; block < born.length; block++) if (columns.tier[block] === number) indices.push(block);
    return { ...tier, track: new Track(blocks, indices, tags, seconds.length) };
  });
  const insides = data.insides.map((inside) => ({ ...inside, track: trackInside(inside, labels) }));
  const steps = new Steps(...["stepNumber", "stepFirst", "stepLast"].map((name) => runningSums(columns[name] ?? [])));
  return { seconds, activity: activityOf(blocks, seconds.length, data.isTrial), tiers, insides, steps };
}

// An axis on which each allocation and free is as wide as its block is large. By the clock, compiling
// would fill the chart, and a GPU's blocks are freed as soon as their work is queued.
function activityOf({ born, died, size, tag }, moments, isTrial) {
  const totals = [{ bytes: 0, count: 0 }, { bytes: 0, count: 0 }];
  size.forEach((bytes, block) => {
    const total = totals[+isTrial[tag[block]]];
    total.bytes += bytes + 1;
    total.count++;
  });
  const scales = [1, Math.min(1, (TRIALS_SHARE * totals[0].bytes) / totals[1].bytes) || 1];
  const widths = new Float64Array(moments + 2);
  size.forEach((bytes, block) => {
    const kind = +isTrial[tag[block]];
    const least = (0.3 * totals[kind].bytes) / totals[kind].count;
    widths[born[block] + 1] = scales[kind] * (least + bytes);
    widths[died[block] + 1] = scales[kind] * (least + bytes / 4);
  });
  return runningSums(widths.subarray(0, moments + 1));
}

// The calls of the run's step. Each has the moments after its `first`, up to and with its `last`.
class Steps {
  constructor(numbers, firsts, lasts) {
    Object.assign(this, { numbers, firsts, lasts });
  }

  // The index of the latest that began before that moment, or -1.
  latest(moment) {
    return d3.bisectLeft(this.firsts, moment) - 1;
  }

  // The number of the step that is running, or 0.
  numberAt(moment) {
    const index = this.latest(moment);
    return index >= 0 && moment <= this.lasts[index] ? this.numbers[index] : 0;
  }

  describe(moment) {
    if (!this.numbers.length) return "";
    const index = this.latest(moment);
    if (index < 0) return `before step ${count(this.numbers[0])}`;
    return `${this.numberAt(moment) ? "in" : "after"} step ${count(this.numbers[index])}`;
  }
}

// XLA's buffers are to its block what blocks are to a tier.
function trackInside({ buffers }, labels) {
  const [tag, address, size, born, died] = d3.transpose(buffers);
  const tags = tag.map((label) => [{ label: labels[label], offset: 0, size: null }]);
  const all = d3.range(buffers.length);
  return new Track({ tag: all, address, size, born, died }, all, tags, d3.max(died));
}
