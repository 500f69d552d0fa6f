"""The report's charts under a mouse, a keyboard and a finger."""

import re

import numpy as np
import pytest
from recordings import summary_of

from shoehorn.profiler._sizes import format_size

TIMELINE, ADDRESSES = "#timelines .pointer", "#address-map .pointer"


def event_of(page):
    return int(page.moment().rpartition(" ")[2].replace(",", ""))


def widths_in_flame(page):
    return page.locator("#flame > button").evaluate_all("all => all.map(box => box.offsetWidth)")


def test_a_press_that_slips_chooses_a_moment_and_a_drag_does_not(visit, offloading):
    page = visit(offloading)
    peak = f"All · {format_size(summary_of(offloading)['peak_bytes'])}"
    assert page.texts("#flame > button")[0] == peak
    assert "mlp_loss" in page.inner_text("#flame")

    def press(across, slip):
        x, y = page.place(TIMELINE, across)
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + slip, y + 1)
        page.mouse.up()
        return page.moment()

    press(0.001, 1)
    assert "peak" not in page.inner_text("#flame-title")
    assert page.texts("#flame > button")[0] != peak
    page.click("#memory .zoom-in")
    zoomed, before = page.picture("#timelines"), page.moment()
    chosen = press(0.8, 1)
    assert (chosen != before, page.picture("#timelines")) == (True, zoomed)
    assert press(0.4, -100) == chosen
    assert page.picture("#timelines") != zoomed


def test_the_wheel_scrolls_the_page_and_zooms_only_with_ctrl(visit, offloading):
    page = visit(offloading)
    for charts, section in ((["#timelines", "#address-map"], "#memory"), (["#inside"], "#insides")):
        whole = [page.picture(chart) for chart in charts]
        page.point(f"{charts[0]} .pointer", 0.6)
        top = page.evaluate("scrollY")
        page.mouse.wheel(0, 40)
        page.wait_for_function("top => scrollY >= top + 40", arg=top)
        assert [page.picture(chart) for chart in charts] == whole

        page.point(f"{charts[0]} .pointer", 0.6)
        page.keyboard.down("Control")
        page.mouse.wheel(0, -1000)
        page.keyboard.up("Control")
        page.wait_for_selector(f"{section} .zoomed")
        assert all(page.picture(chart) != old for chart, old in zip(charts, whole, strict=True))
        page.click(f"{section} .zoom-all")
        assert [page.picture(chart) for chart in charts] == whole


def test_each_control_and_tooltip_answers_the_mouse(visit, offloading):
    page = visit(offloading)
    for control in ("text=By the clock", "text=By activity", "#to-peak", "#last-step"):
        before = page.picture("#timelines")
        page.click(control)
        assert page.picture("#timelines") != before
    page.point(TIMELINE, 0.5)
    assert "Activations" in page.tip()
    tips = []
    for down in np.linspace(0.05, 0.95, 8):
        page.point(ADDRESSES, 0.5, down)
        tips.append(page.tip())
    assert any("steps.py:" in tip and "x = activation(x @ weight)" in tip for tip in tips)
    page.point("#loss .pointer", 0.01)
    assert page.tip() == "3 step 1"
    page.click("#peak >> text=By scope")
    assert (page.is_visible("#by-scope"), page.is_visible("#by-line")) == (True, False)


def test_the_last_step_has_its_number_and_times_that_differ(visit, leaking):
    page = visit(leaking)
    page.click("#last-step")
    for axis in ("By the clock", "By activity"):
        page.click(f"text={axis}")
        page.wait_for_drawing()
        ticks = page.texts("#timelines .x text")
        assert len(set(ticks)) == len(ticks) > 2
        assert page.texts("#timelines .steps text") == ["step 40"]
    seconds = []
    for across in (0.4, 0.99):
        page.mouse.click(*page.place(TIMELINE, across))
        seconds += re.findall(r"^(?:in|after) step 40, at (\S+) s", page.moment())
    earlier, later = map(float, seconds)
    assert earlier < later


def test_the_keyboard_reaches_every_chart_and_reads_its_tooltip(visit, offloading):
    page, tips = visit(offloading), []
    while not page.evaluate("document.activeElement.closest('footer') !== null"):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.matches('.chart, #flame > *')"):
            tips.append(page.tip())
    assert len(tips) == page.locator(".chart, #flame").count()
    assert all(tips)


def test_the_keyboard_chooses_a_moment_zooms_and_widens_a_box(visit, offloading):
    page = visit(offloading)
    whole, timeline = page.picture("#timelines"), page.locator("#timelines .chart").first
    timeline.press("Home")
    first = event_of(page)
    timeline.press("ArrowRight")
    assert event_of(page) > first
    assert page.moment().rpartition(", event")[0] in page.tip()
    timeline.press("+")
    assert page.picture("#timelines") != whole
    timeline.press("0")
    assert page.picture("#timelines") == whole

    page.press("#to-peak", "Enter")
    before = widths_in_flame(page)
    page.locator("#flame > button").first.focus()
    while page.evaluate("document.activeElement.offsetWidth") >= before[0] - 2:
        tip = page.tip()
        page.keyboard.press("ArrowDown")
        assert page.tip() != tip
    page.keyboard.press("Enter")
    assert page.evaluate("document.activeElement.offsetWidth") == before[0]
    page.keyboard.press("Escape")
    assert sorted(widths_in_flame(page)) == sorted(before)


def test_a_finger_chooses_a_moment_widens_a_box_and_reads_tooltips(visit, offloading):
    page = visit(offloading, on_phone=True)
    assert "Tap a moment" in page.inner_text("#memory")
    widths = widths_in_flame(page)
    second_widest = widths.index(max(width for width in widths if width < widths[0] - 2))
    selector = f"#flame > button >> nth={second_widest}"
    name = page.get_attribute(selector, "aria-label").partition(" · ")[0]
    box = page.query_selector(selector)
    page.tap(selector)
    page.wait_for_function("box => box.offsetWidth === box.parentNode.offsetWidth", arg=box)
    assert page.tip().startswith(name)

    peak = page.moment()
    page.tap(TIMELINE, 0.3)
    assert page.moment() != peak
    assert " live " in page.tip()
    tip = page.locator("#tip").bounding_box()
    assert 0 <= tip["x"] <= page.viewport_size["width"] - tip["width"]
    page.tap("h1")
    assert page.tip() == ""


@pytest.mark.parametrize("chart", ["#timelines", "#inside"])
def test_a_finger_scrolls_the_page_over_a_chart_and_two_zoom_it(visit, offloading, chart):
    page, plot = visit(offloading, on_phone=True), f"{chart} .pointer"
    whole, chosen = page.picture(chart), page.moment()
    left, right = page.place(plot, 0.4), page.place(plot, 0.6)
    page.touch((left, np.add(left, (-60, 0))), (right, np.add(right, (60, 0))))
    page.wait_for_selector(f"{chart} .zoomed")
    zoomed, start, top = page.picture(chart), page.place(plot, 0.5), page.evaluate("scrollY")
    page.touch((start, np.add(start, (3, -150))))
    page.wait_for_function("top => scrollY > top + 50", arg=top)
    assert page.picture(chart) == zoomed != whole
    assert page.moment() == chosen
