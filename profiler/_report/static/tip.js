// The one tooltip. It lies in the page and not in the window, so it scrolls with what it is about.

// Each row is some text, or an object with `text` and perhaps `code`, `quiet` or a `dot`'s class.
function fillTip(rows) {
  const tip = d3.select("#tip").attr("hidden", null).style("left", 0).text("");
  for (const row of rows.filter((row) => row && row.text !== "")) {
    const line = tip.append("div").classed("quiet", Boolean(row.quiet));
    if (row.dot) line.append("i").attr("class", `dot ${row.dot}`);
    line.append(row.code ? "code" : "span").text(row.text ?? row);
  }
  return tip.node().getBoundingClientRect();
}

// At a place in the window, or as near to it as stays inside.
function placeTip({ width, height }, left, top) {
  const { clientWidth, clientHeight } = document.documentElement;
  d3.select("#tip")
    .style("left", `${scrollX + clamp(left, 4, clientWidth - width - 4)}px`)
    .style("top", `${scrollY + clamp(top, 4, clientHeight - height - 4)}px`);
}

// Beside a point of the window. Where neither side has the width, below `clearY` instead.
function showTip({ clientX, clientY }, rows, clearY = clientY + 12) {
  const size = fillTip(rows);
  if (clientX + size.width + 24 < document.documentElement.clientWidth) placeTip(size, clientX + 16, clientY + 12);
  else if (clientX - size.width > 24) placeTip(size, clientX - size.width - 16, clientY + 12);
  else placeTip(size, clientX - size.width / 2, clearY);
}

function showTipIn(plot, column, row, rows) {
  const { left, top, bottom } = plot.pointer.node().getBoundingClientRect();
  showTip({ clientX: left + column, clientY: top + row }, rows, bottom + 4);
}

function showTipUnder(element, rows) {
  element.scrollIntoView({ block: "nearest" });
  const { left, bottom } = element.getBoundingClientRect();
  placeTip(fillTip(rows), left + 12, bottom + 4);
}

function hideTip() {
  d3.select("#tip").attr("hidden", "");
}

// A finger leaves as it lifts, which is just when the tooltip can be read.
function hideTipUnlessTouched(event) {
  if (event.pointerType !== "touch") hideTip();
}

addEventListener("pointerdown", (event) => event.pointerType === "touch" && hideTip(), true);
addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
