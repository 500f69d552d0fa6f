"""Headless Chromium, and the runs whose pages the browser tests open. Each run is made once."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recordings import MIB, shoehorn
from settling import settle
from steps import layers, mlp_arguments, mlp_step

from shoehorn.profiler import fit, install, profile
from shoehorn.profiler._record import recorder
from shoehorn.profiler.pool import Tier


class Report:
    """A run's page. What it doesn't define is that of Playwright's `Page`."""

    def __init__(self, page, devtools):
        self._page, self._devtools = page, devtools

    def __getattr__(self, name):
        return getattr(self._page, name)

    def place(self, selector, across, down=0.5):
        """Scrolls to an element, and returns the point at those shares of its width and height."""
        box = self.locator(selector).first.evaluate(
            """element => {
                element.scrollIntoView({block: "center"});
                return element.getBoundingClientRect().toJSON();
            }"""
        )
        return box["x"] + across * box["width"], box["y"] + down * box["height"]

    def point(self, selector, across, down=0.5):
        self.mouse.move(*self.place(selector, across, down))

    def touch(self, *paths):
        """Moves one finger along each path, which is a start and an end."""
        for number, share in enumerate(np.linspace(0, 1, 6)):
            places = [np.add(start, share * np.subtract(end, start)) for start, end in paths]
            fingers = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(places)]
            kind = "touchMove" if number else "touchStart"
            self._devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        self._devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def tap(self, selector, across=0.5):
        """With a finger that slips a little."""
        start = self.place(selector, across)
        self.touch((start, np.add(start, 2)))
        self.wait_for_drawing()

    def wait_for_drawing(self):
        self.evaluate("new Promise(f => requestAnimationFrame(() => requestAnimationFrame(f)))")

    def picture(self, selector):
        self.wait_for_drawing()
        return self.locator(f"{selector} canvas").first.evaluate("canvas => canvas.toDataURL()")

    def texts(self, selector):
        """Of each visible element that matches, with its white space collapsed."""
        texts = self.locator(f"{selector} >> visible=true").evaluate_all(
            "elements => elements.map(element => element.innerText ?? element.textContent)"
        )
        return [" ".join(text.split()) for text in texts]

    def tip(self):
        return "".join(self.texts("#tip"))

    def moment(self):
        """The one that the flame graph shows."""
        return self.text_content("#flame-moment")


@pytest.fixture(scope="session")
def chromium():
    pytest.importorskip("playwright")
    return shutil.which("chromium") or pytest.skip("Chromium isn't installed")


@pytest.fixture(scope="module")
def tab(chromium):
    """One for all of a module's tests, since a new one costs more than a test does. It isn't kept
    for the session, since Playwright keeps an event loop running in this thread."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield browser.new_page()
        browser.close()


@pytest.fixture
def visit(tab):
    """Opens a run's page. It may make no request, raise no error and show no dialogue."""
    troubles, devtools = [], tab.context.new_cdp_session(tab)
    listeners = {
        "request": lambda sent: sent.url.endswith("/report.html") or troubles.append(sent.url),
        "console": lambda message: troubles.append(message.text),
        "pageerror": lambda error: troubles.append(error.stack),
        "dialog": lambda dialog: (troubles.append(dialog.message), dialog.dismiss()),
    }

    def open_page(run, on_phone=False):
        tab.set_viewport_size({"width": 390 if on_phone else 1280, "height": 800})
        tab.emulate_media(color_scheme="light")
        if on_phone:
            devtools.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
        tab.goto((run / "report.html").as_uri())
        tab.wait_for_selector("body[data-drawn]")
        return Report(tab, devtools)

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    # A page that was only loaded again would get its scroll position back.
    tab.goto("about:blank")
    devtools.detach()
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert troubles == []


@pytest.fixture(scope="session")
def offloading(chromium, tmp_path_factory):
    """Six steps of a plan that offloads, so it has two tiers and waits for copies."""
    run, step = tmp_path_factory.mktemp("offloading"), fit(mlp_step, layers(8), policy="offload")
    (weights, x), kept = mlp_arguments(), []
    step.plan(weights, x)
    with profile(run) as recording:
        for _ in range(6):
            weights, _ = step(weights, x)
            kept.append(jnp.sin(weights[0]))
        recording.note(losses=[3, 2, np.nan, 1], confusion_matrix=np.eye(40, dtype=int))
    return run


def classifier_step(weights, x):
    def loss(weights):
        logits = x @ weights
        # From JAX 0.12, XLA fuses a plain cross-entropy so that no logits are stored.
        return -jnp.mean(jax.nn.softmax(logits).max(1))

    return weights - jax.grad(loss)(weights)


@pytest.fixture(scope="session")
def tiled(chromium, tmp_path_factory):
    """A plan that saves only by tiling. As in training, it is made before the recording starts."""
    run, step = tmp_path_factory.mktemp("tiled"), fit(classifier_step, "60%")
    weights, x = jnp.zeros((16, 1024)), jnp.ones((4096, 16))
    step.plan(weights, x)
    with profile(run):
        step(weights, x)
    return run


@pytest.fixture(scope="session")
def summary_only(tiled, tmp_path_factory):
    run = tmp_path_factory.mktemp("summary")
    shutil.copy(tiled / "summary.json", run)
    assert shoehorn("report", run).exit_code == 0
    return run


@jax.jit
def denoiser_step(gain, x):
    def loss(gain):
        denoised = jnp.tanh(gain * x)
        return jnp.mean((denoised - x) ** 2), denoised

    gradient, denoised = jax.grad(loss, has_aux=True)(gain)
    return gain - gradient, denoised


@pytest.fixture(scope="session")
def leaking(chromium, tmp_path_factory):
    """Each of 40 steps returns 2 MiB of its batch's shape, and the loop keeps them all."""
    run, gain, history = tmp_path_factory.mktemp("leaking"), jnp.ones(512), []
    with profile(run):
        for _ in range(40):
            x = jnp.ones((1024, 512))
            gain, denoised = denoiser_step(gain, x)
            history.append(denoised)
    return run


@pytest.fixture(scope="session")
def out_of_memory(chromium, tmp_path_factory):
    """It asks for 96 MiB where 32 MiB is free."""
    run = tmp_path_factory.mktemp("refused")
    held = jnp.ones(MIB)
    settle()
    install(limit=install().stats().live_bytes + 32 * MIB)
    try:
        with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"), profile(run):
            jnp.tile(held, 24).block_until_ready()
    finally:
        install(limit=2**62)
    return run


@pytest.fixture(scope="session")
def with_gaps(chromium, tmp_path_factory):
    """Too long to be kept whole, since its segments are made short."""
    run = tmp_path_factory.mktemp("gaps")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "SEGMENT_EVENTS", 256)
        with profile(run):
            for size in range(1, 20_000):
                Tier.host().allocate(size).free()
    return run


@pytest.fixture(scope="session")
def format_1(chromium, tmp_path_factory):
    run = tmp_path_factory.mktemp("format-1")
    shutil.copytree(Path(__file__).parents[1] / "data" / "recording-1", run / "recording")
    assert shoehorn("report", run).exit_code == 0
    return run
