// Turns what a mouse, a finger or the keyboard does to a plot into calls of its handlers.
//
// The wheel and an upright swipe belong to the page, which scrolls. Only Ctrl or a pinch zooms.

// A press that slips by no more than so many pixels is still a click.
const SLIP = { mouse: 5, pen: 8, touch: 10 };
const STEPS_WITH_SHIFT = 10;

function isShortcut(event) {
  return event.ctrlKey || event.metaKey || event.altKey;
}

// The handlers, of which `pan` and `zoom` may be absent:
//   point(column, row), choose(column, row), leave(), focus()
//   pan(pixels), which says whether there is anything to move
//   zoom(factor, column)
//   keys, with a function for each key's name, which gets how many steps to take
function listen(plot, handlers) {
  listenToPointers(plot, handlers);
  listenToWheel(plot, handlers);
  plot.box
    .on("focus", ({ target }) => {
      if (!target.matches(":focus-visible")) return;
      // The browser would scroll only later, after the tooltip is placed.
      target.scrollIntoView({ block: "nearest" });
      handlers.focus();
    })
    .on("blur", () => handlers.leave())
    .on("keydown", (event) => {
      if (event.key === "Tab") hideTip();
      if (!(event.key in handlers.keys) || isShortcut(event)) return;
      event.preventDefault();
      handlers.keys[event.key](event.shiftKey ? STEPS_WITH_SHIFT : 1);
    });
}

function placeIn(plot, event) {
  const [x, y] = d3.pointer(event, plot.pointer.node());
  return [clamp(Math.floor(x), 0, plot.width - 1), clamp(y, 0, plot.height)];
}

function listenToPointers(plot, handlers) {
  // For each pointer that is down, how far right it is.
  const pressed = new Map();
  let hasDragged = false;

  function move(event) {
    const [before, now] = [pressed.get(event.pointerId), event.clientX];
    if (before === undefined) return handlers.point(...placeIn(plot, event));
    const other = [...pressed].find(([id]) => id !== event.pointerId)?.[1];
    if (other !== undefined) {
      const spread = (x) => Math.max(20, Math.abs(x - other));
      handlers.zoom?.(spread(now) / spread(before), other - plot.pointer.node().getBoundingClientRect().left);
      hasDragged = true;
    } else if (!hasDragged && Math.abs(now - before) <= (SLIP[event.pointerType] ?? SLIP.mouse)) {
      return;
    } else if (handlers.pan?.(now - before)) {
      hasDragged = true;
    } else {
      // With nothing to move, a drag reads along the chart, and chooses where it ends.
      handlers.point(...placeIn(plot, event));
    }
    if (hasDragged) hideTip();
    pressed.set(event.pointerId, now);
  }

  plot.pointer
    .on("pointerdown", (event) => {
      if (event.button) return;
      if (!pressed.size) hasDragged = false;
      pressed.set(event.pointerId, event.clientX);
      event.target.setPointerCapture(event.pointerId);
    })
    .on("pointermove", move)
    .on("pointerup", (event) => pressed.delete(event.pointerId) && !hasDragged && handlers.choose(...placeIn(plot, event)))
    // The page has taken the gesture over, to scroll.
    .on("pointercancel", (event) => pressed.delete(event.pointerId))
    .on("pointerleave", (event) => {
      handlers.leave();
      hideTipUnlessTouched(event);
    });
}

function listenToWheel(plot, { pan, zoom }) {
  if (!zoom) return;
  const onWheel = (event) => {
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    // A pinch on a touchpad also arrives as the wheel with Ctrl, in far smaller steps.
    if (event.ctrlKey || event.metaKey) zoom(2 ** (-clamp(pixels * event.deltaY, -40, 40) / 60), placeIn(plot, event)[0]);
    else if (Math.abs(event.deltaX) <= Math.abs(event.deltaY) || !pan(-pixels * event.deltaX)) return;
    event.preventDefault();
    hideTip();
  };
  plot.pointer.on("wheel", onWheel, { passive: false });
}
