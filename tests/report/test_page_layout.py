"""The report's page at the widths of a phone, a tablet and a desktop, in light and in dark."""

import pytest

OPEN_ALL = "document.querySelectorAll('details').forEach(details => details.open = true)"
# Lines and sources that are clipped, lie outside the window, or are squeezed into a column so
# narrow that they wrap though they are short.
UNREADABLE = """
    [...document.querySelectorAll(".row:not(.titles) > :is(.place, .source), td.what")]
        .filter(cell => cell.checkVisibility())
        .filter(cell => {
            const {left, right, width} = cell.getBoundingClientRect();
            const isClipped = cell.scrollWidth > cell.clientWidth + 1;
            const isSqueezed = width < Math.min(200, 7 * cell.textContent.trim().length);
            return isClipped || isSqueezed || left < 0 || right > innerWidth;
        })
        .map(cell => cell.textContent)
"""
MARKER = """summary => {
    const {content, borderBottomWidth, rotate} = getComputedStyle(summary, "::before");
    return content !== "none" && parseFloat(borderBottomWidth) > 0 && rotate;
}"""


@pytest.mark.parametrize("run", ["offloading", "out_of_memory", "summary_only"])
def test_every_row_shows_its_line_and_source_at_every_width(visit, request, run):
    page = visit(request.getfixturevalue(run))
    page.evaluate(OPEN_ALL)
    for width in (1280, 768, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function("() => document.querySelector('canvas').offsetWidth < innerWidth")
        assert page.texts(".row > .place")
        assert page.evaluate(UNREADABLE) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_rows_that_open_have_a_marker_that_turns(visit, offloading):
    page = visit(offloading)
    assert all(page.locator("summary").evaluate_all(f"all => all.map({MARKER})"))
    row = page.locator("#by-line summary").first
    closed = row.evaluate(MARKER)
    assert page.texts("#by-line .opened") == []
    row.press("Enter")
    assert row.evaluate(MARKER) != closed
    assert len(page.texts("#by-line .opened")) == 1


def test_the_theme_follows_the_system_until_its_button_is_pressed(visit, offloading):
    page = visit(offloading)

    def look():
        paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return paper, page.picture("#timelines")

    light = look()
    page.emulate_media(color_scheme="dark")
    dark = look()
    assert (dark[0] != light[0], dark[1] != light[1]) == (True, True)
    page.click("#theme")
    assert look() == light
