"""The report in headless Chromium."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from steps import layers, mlp_arguments, mlp_step

from shoehorn.profiler import fit, profile
from shoehorn.profiler._report.folder import write_page
from shoehorn.profiler._sizes import format_size

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium isn't installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a run's page. It may make no request, raise no error and show no dialogue."""
    troubles = []

    def open_page(run, **options):
        page = browser.new_page(viewport={"width": 1280, "height": 800}, **options)
        address = (run / "report.html").as_uri()
        page.on("request", lambda r: r.url.endswith("/report.html") or troubles.append(r.url))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(error.stack))
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.goto(address)
        page.wait_for_selector("body[data-drawn]")
        return page

    yield open_page
    assert troubles == []


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, step = tmp_path_factory.mktemp("run"), fit(mlp_step, layers(8), policy="offload")
    (weights, x), kept = mlp_arguments(), []
    step.plan(weights, x)
    with profile(folder) as recording:
        for _ in range(6):
            weights, _ = step(weights, x)
            kept.append(jnp.sin(weights[0]))
        recording.note(losses=[3, 2, np.nan, 1], confusion_matrix=np.eye(2, dtype=int))
    return folder


def point(page, selector, across, down=0.5):
    page.locator(selector).first.scroll_into_view_if_needed()
    box = page.locator(selector).first.bounding_box()
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])


def picture(page, selector):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.locator(f"{selector} canvas").first.evaluate("canvas => canvas.toDataURL()")


def test_zooming_moves_the_timeline_and_the_address_map_together(visit, run):
    page = visit(run)
    charts = "#timelines", "#address-map"
    whole = [picture(page, chart) for chart in charts]
    point(page, "#timelines .pointer", 0.6)
    page.mouse.wheel(0, -1000)
    page.wait_for_function("() => document.querySelector('.pointer').__zoom.k > 1")
    assert all(picture(page, chart) != old for chart, old in zip(charts, whole, strict=True))
    page.click("#whole-run")
    assert [picture(page, chart) for chart in charts] == whole
    for control in ("#last-step", "#to-peak", "text=By the clock", "text=The plan's choices"):
        before = picture(page, "#timelines")
        page.click(control)
        assert picture(page, "#timelines") != before


def test_hovering_names_what_is_there(visit, run):
    page = visit(run)
    page.click("#last-step")
    picture(page, "#timelines")
    point(page, "#timelines .pointer", 0.5)
    assert "Activations" in page.inner_text("#tip")
    tips = []
    for down in np.linspace(0.05, 0.95, 12):
        point(page, "#address-map .pointer", 0.5, down)
        tips.append(page.inner_text("#tip"))
    assert any("steps.py:" in tip and "x = activation(x @ weight)" in tip for tip in tips)
    point(page, "#loss .pointer", 0.01)
    assert page.inner_text("#tip").split() == ["3", "step", "1"]


def test_the_flame_graph_shows_the_peak_and_then_the_moment_that_is_clicked(visit, run):
    page, peak = visit(run), json.loads((run / "summary.json").read_text())["peak_bytes"]
    assert page.inner_text("#flame > div") == f"All · {format_size(peak)}"
    assert "mlp_loss" in page.inner_text("#flame")
    point(page, "#timelines .pointer", 0.001)
    page.mouse.down()
    page.mouse.up()
    assert "peak" not in page.inner_text("#flame-title")
    assert page.inner_text("#flame > div") != f"All · {format_size(peak)}"


def test_every_section_is_there_in_light_and_in_dark(visit, run):
    light, dark = visit(run), visit(run, color_scheme="dark")
    assert light.locator("#timelines .chart").count() >= 2
    assert "steps.py:" in light.inner_text("#by-line")
    assert "test_page.py:" in light.inner_text("#growth")
    assert "prefetch" in light.inner_text("#plan")
    assert light.is_visible("#outside")
    assert light.is_visible("#confusion")
    assert light.evaluate("document.documentElement.scrollWidth <= innerWidth")
    light.click("#peak >> text=By scope")
    assert (light.is_visible("#by-scope"), light.is_visible("#by-line")) == (True, False)

    paper = "getComputedStyle(document.body).backgroundColor"
    assert light.evaluate(paper) != dark.evaluate(paper)
    light.click("#theme")
    assert light.evaluate(paper) == dark.evaluate(paper)


def test_names_from_the_users_code_stay_text(visit, tmp_path):
    body = "return jnp.sin(jnp.sin(x @ x) @ x).sum()"
    source = f"def step(x):\n    with jax.named_scope({HOSTILE!r}): {body}"
    path, names = tmp_path / "<b onclick=alert(3)>.py", {"jax": jax, "jnp": jnp}
    path.write_text(source)
    exec(compile(source, path, "exec"), names)
    with profile(tmp_path / "<i>") as recording:
        jax.jit(jax.grad(names["step"]))(jnp.ones((1024, 1024)))
        recording.note(classes=[HOSTILE], confusion_matrix=[[1]], network=HOSTILE)
    page = visit(tmp_path / "<i>")
    point(page, "#inside .chart:last-child .pointer", 0.3, 0.7)
    assert page.is_visible("#tip")
    page.click("#flames >> text=By scope")
    assert page.inner_text("h1") == "<i>"
    assert page.inner_text("#confusion th") == HOSTILE
    assert page.locator("img, b[onclick]").count() == 0
    assert page.locator("script").count() == 3


def test_a_run_with_only_a_summary_is_drawn_from_that(visit, tmp_path):
    summary = {"peak_bytes": 9, "live_bytes": [1, 9, 2], "budget_bytes": 10, "jit_bytes": 20}
    write_page(tmp_path, None, summary)
    page = visit(tmp_path)
    point(page, "#live-bytes .pointer", 0.5)
    assert page.inner_text("#tip").startswith("9 B")
