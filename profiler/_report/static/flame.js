// A flame graph of what is live at one moment.

// Each holding hangs under its callers, if `by` is "line", or else under its scopes.
function flameTree(holdings, by) {
  let nodes = 0;
  const node = (name, frame) => ({ id: nodes++, name, frame, size: 0, below: new Map(), keys: new Set() });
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

class Flame {
  constructor(holdings, palette, by) {
    this.palette = palette;
    this.root = flameTree(holdings.map((held) => ({ ...held, key: palette.keyOf(held.label) })), by);
    this.parent = d3.select("#flame").text("");
    // Tab stops at this box only, and the arrow keys move on from it.
    this.current = this.root;
    this.widen(this.root);
  }

  // Gives that box the whole width.
  widen(widest) {
    this.widest = widest;
    const x = d3.scaleLinear([widest.x0, widest.x1], [0, this.parent.node().clientWidth]).clamp(true);
    const widthOf = (node) => x(node.x1) - x(node.x0);
    this.shown = this.root.descendants().filter((node) => node === this.root || widthOf(node) >= 2);
    if (!this.shown.includes(this.current)) this.current = widest;
    const title = (node) => `${node.data.name} · ${formatSize(node.value)}`;
    this.parent.style("--rows", 1 + d3.max(this.shown, (node) => node.depth));
    this.boxes = this.parent
      .selectAll("button")
      .data(this.shown, (node) => node.data.id)
      .join((added) => this.listenTo(added.append("button")))
      .attr("class", ({ data }) => (data.keys.size === 1 ? [...data.keys][0] : "mixed"))
      .attr("tabindex", (node) => (node === this.current ? 0 : -1))
      .attr("aria-label", title)
      .style("left", (node) => `${x(node.x0)}px`)
      .style("width", (node) => `${widthOf(node)}px`)
      .style("--row", (node) => node.depth)
      .text((node) => (widthOf(node) > 36 ? title(node) : ""));
  }

  listenTo(boxes) {
    return boxes
      .on("click", (event, node) => {
        this.current = node;
        this.widen(node === this.widest ? this.root : node);
        showTipUnder(event.currentTarget, this.describe(node));
      })
      .on("pointermove", (event, node) => event.pointerType !== "touch" && showTip(event, this.describe(node)))
      .on("pointerleave", hideTipUnlessTouched)
      .on("focus", ({ target }, node) => target.matches(":focus-visible") && showTipUnder(target, this.describe(node)))
      .on("blur", hideTip)
      .on("keydown", (event, node) => this.onKey(event, node));
  }

  onKey(event, node) {
    const row = d3.sort(this.shown.filter((other) => other.depth === node.depth), (other) => other.x0);
    const targets = {
      ArrowLeft: row[row.indexOf(node) - 1],
      ArrowRight: row[row.indexOf(node) + 1],
      ArrowUp: node.parent,
      ArrowDown: node.children?.find((child) => this.shown.includes(child)),
      Escape: node,
    };
    if (!(event.key in targets) || isShortcut(event)) return;
    event.preventDefault();
    this.current = targets[event.key] ?? node;
    this.widen(event.key === "Escape" ? this.root : this.widest);
    this.boxes.filter((other) => other === this.current).node().focus();
  }

  describe({ data, value }) {
    return [
      data.name,
      `${formatSize(value)}, ${d3.format(".1%")(value / this.root.value || 0)} of all`,
      data.frame && { text: data.frame.text, code: true },
      ...[...data.keys].map((key) => ({ text: this.palette.names[key], dot: key })),
    ];
  }
}
