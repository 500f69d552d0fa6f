// A flame graph of what is live at one moment.

const FLAME_ROW = 22;

function flameTree(holdings, by) {
  const node = (name, frame) => ({ name, frame, size: 0, below: new Map(), keys: new Set() });
  const root = node("All");
  for (const { label, size, key } of holdings) {
    const callers =
      by === "line"
        ? label.stack.map((frame) => [`${frame.place} ${frame.name}`, frame])
        : (label.scope || label.name.replace(/\W+/g, "/")).split("/").filter(Boolean).map((name) => [name]);
    let at = root;
    at.keys.add(key);
    for (const [name, frame] of [...callers, [`${label.op} ${label.shape}`]]) {
      if (!at.below.has(name)) at.below.set(name, node(name, frame));
      at = at.below.get(name);
      at.keys.add(key);
    }
    at.size += size;
  }
  const tree = d3.hierarchy(root, (parent) => [...parent.below.values()]).sum((each) => each.size);
  return d3.partition()(tree.sort((a, b) => b.value - a.value));
}

function drawFlame(holdings, palette) {
  const keyed = holdings.map((held) => ({ ...held, key: palette.keyOf(held.label) }));
  const root = flameTree(keyed, chosen("flame"));
  const flame = d3.select("#flame");
  const width = flame.node().clientWidth;

  function widen(focus) {
    const x = d3.scaleLinear([focus.x0, focus.x1], [0, width]).clamp(true);
    const shown = root.descendants().filter((node) => x(node.x1) - x(node.x0) >= 2);
    flame.style("height", `${FLAME_ROW * (1 + (d3.max(shown, (node) => node.depth) ?? 0))}px`);
    flame
      .selectAll("div")
      .data(shown)
      .join("div")
      .attr("class", ({ data }) => (data.keys.size === 1 ? [...data.keys][0] : "mixed"))
      .style("left", (node) => `${x(node.x0)}px`)
      .style("width", (node) => `${x(node.x1) - x(node.x0)}px`)
      .style("top", (node) => `${FLAME_ROW * node.depth}px`)
      .text((node) => (x(node.x1) - x(node.x0) > 36 ? `${node.data.name} · ${formatSize(node.value)}` : ""))
      .on("click", (_, node) => widen(node === focus ? root : node))
      .on("pointerleave", hideTip)
      .on("pointermove", (event, { data, value }) =>
        showTip(event, [
          data.name,
          `${formatSize(value)}, ${d3.format(".1%")(value / root.value)} of all`,
          data.frame && { text: data.frame.text, code: true },
          ...[...data.keys].map((key) => ({ text: palette.names[key], dot: key })),
        ]),
      );
  }
  widen(root);
}
