// Blocks with lifetimes. Each is live from the moment `born` to just before `died`.
//
// However many there are, a chart shows one moment for each column of pixels: the one in that
// column with the most bytes live. So no peak is ever lost, and all that is drawn was live together.

class Track {
  // `blocks` has a column for each field, and `indices` says which of its rows are this track's.
  constructor(blocks, indices, tags, moments) {
    Object.assign(this, { blocks, indices, tags });
    const changes = new Float64Array(moments + 1);
    for (const block of indices) {
      changes[blocks.born[block]] += blocks.size[block];
      changes[blocks.died[block]] -= blocks.size[block];
    }
    this.live = runningSums(changes.subarray(0, moments));
  }

  // `edges` has the moment at the left of each column, and at the right of the last.
  sample(edges) {
    return Int32Array.from({ length: edges.length - 1 }, (_, column) => {
      let highest = edges[column];
      for (let moment = highest + 1; moment <= edges[column + 1]; moment++) {
        if (this.live[moment] > this.live[highest]) highest = moment;
      }
      return highest;
    });
  }

  // Visits those that are live in any column, with the first such column and the one past the last.
  eachIn(moments, visit) {
    const { born, died } = this.blocks;
    let first = 0;
    for (const block of this.indices) {
      while (first < moments.length && moments[first] < born[block]) first++;
      if (first === moments.length) return;
      if (moments[first] < died[block]) visit(block, first, d3.bisectLeft(moments, died[block], first));
    }
  }

  // The bytes in each column for each of some keys, which `keyOf` gives a label.
  layers(moments, keys, keyOf) {
    const changes = keys.map(() => new Float64Array(moments.length + 1));
    const shares = [];
    this.eachIn(moments, (block, first, end) => {
      const tag = this.blocks.tag[block];
      shares[tag] ??= d3.rollups(
        this.tags[tag],
        (parts) => d3.sum(parts, (part) => part.size),
        (part) => keys.indexOf(keyOf(part.label)),
      );
      for (const [key, share] of shares[tag]) {
        const size = share || this.blocks.size[block];
        changes[key][first] += size;
        changes[key][end] -= size;
      }
    });
    return changes.map((layer) => runningSums(layer));
  }

  // What is live then, as labels with their bytes.
  holdings(moment) {
    const byTag = new Map();
    this.eachIn([moment], (block) => {
      const [number, bytes] = byTag.get(this.blocks.tag[block]) ?? [0, 0];
      byTag.set(this.blocks.tag[block], [number + 1, bytes + this.blocks.size[block]]);
    });
    return [...byTag].flatMap(([tag, [number, bytes]]) =>
      this.tags[tag].map(({ label, size }) => ({ label, size: size === null ? bytes : number * size })),
    );
  }

  // The middle of each part of each block that is live then, from the lowest address up.
  middles(moment) {
    const { address, size, tag } = this.blocks;
    const middles = [];
    this.eachIn([moment], (block) => {
      for (const part of this.tags[tag[block]]) middles.push(address[block] + part.offset + (part.size ?? size[block]) / 2);
    });
    return middles.sort(d3.ascending);
  }

  // The block and the part of it that are nearest to an address, within `tolerance` of it.
  find(moment, address, tolerance) {
    let found;
    this.eachIn([moment], (block) => {
      const offset = address - this.blocks.address[block];
      const distance = Math.max(0, -offset, offset - this.blocks.size[block]);
      if (distance > tolerance) return;
      const parts = this.tags[this.blocks.tag[block]];
      found = { block, part: parts.findLast((part) => part.offset <= offset) ?? parts[0] };
      tolerance = distance;
    });
    return found;
  }
}
