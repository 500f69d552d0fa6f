"""What the report's page says about each kind of run, in headless Chromium."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recordings import MIB, shoehorn, summary_of

from shoehorn.profiler import profile
from shoehorn.profiler._sizes import format_size, parse_size

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def figures(page, section):
    return dict(zip(page.texts(f"{section} dt"), page.texts(f"{section} dd"), strict=True))


def savings_by_line(page):
    """In bytes, from the rows such as `-8.00 MiB 9.00 MiB → 1.00 MiB model.py:4`."""
    saved = {}
    for row in page.texts("#saved .row"):
        sign, size, line = re.match(r"([-+])(\S+ \S+) .* → \S+ \S+ (\S+)", row).groups()
        saved[line] = parse_size(size, "size") * (1 if sign == "-" else -1)
    return saved


def test_a_plan_that_only_tiles_says_where_the_bytes_went(visit, tiled):
    page, (program,) = visit(tiled), summary_of(tiled)["changed_programs"]
    saved = program["jit_bytes"] - program["peak_bytes"]
    assert figures(page, "#plan") == {
        "jax.jit's need": format_size(program["jit_bytes"]),
        "The plan's need": format_size(program["peak_bytes"]),
        "Saved": format_size(saved),
    }
    assert "is tiled" in page.inner_text("#methods")
    assert sum(savings_by_line(page).values()) == pytest.approx(saved, rel=0.02)
    assert any(re.search("tiled .*logits", row) for row in page.texts("#saved .row"))
    page.click("#saved summary.row")
    assert re.match(r"Under jax.jit: .*f32\[4096,1024\].* Under", page.texts("#saved .opened")[0])


def test_a_summary_alone_shows_the_step_the_peak_and_the_savings(visit, summary_only):
    page, summary = visit(summary_only), summary_of(summary_only)
    assert figures(page, "header")["Peak"] == format_size(summary["peak_bytes"])
    assert summary["peak_lines"][0]["line"] in page.texts("#by-line .row")[0]
    assert summary["plan_lines"][0]["line"] in savings_by_line(page)
    # These rows have nothing inside, so they mustn't look as if they opened.
    assert page.locator("summary.row").count() == 0
    page.point("#live-bytes .pointer", 0)
    assert page.tip() == f"{format_size(summary['live_bytes'][0])} event 1"


def test_a_summary_with_only_the_first_keys_of_format_1_is_drawn(visit, tmp_path):
    summary = {"peak_bytes": 9, "live_bytes": [1, 9, 2], "budget_bytes": 10, "jit_bytes": 20}
    (tmp_path / "summary.json").write_text(json.dumps({"format": 1, **summary}))
    shoehorn("report", tmp_path)
    page = visit(tmp_path)
    assert list(figures(page, "header").values()) == ["9 B", "10 B", "20 B"]
    page.point("#live-bytes .pointer", 0.5)
    assert page.tip() == "9 B event 2"


def test_a_recording_of_format_1_keeps_its_tiers_its_plan_and_its_waits(visit, format_1):
    page = visit(format_1)
    assert page.texts("#flame > button")[0] == "All · 1.29 MiB"
    assert page.locator("#timelines .chart").count() == 2
    assert "768.0 KiB of values is offloaded" in page.inner_text("#methods")
    page.click("#schedule > summary")
    waits = page.texts("#schedule .alarm .action")
    assert waits == 3 * ["wait for offload"] + 3 * ["wait for prefetch"]


def test_a_leak_has_its_total_and_its_source(visit, leaking):
    (row,) = visit(leaking).texts("#growth summary")
    assert re.fullmatch(r"\+2.00 MiB 80.0 MiB conftest.py:\d+ denoised = jnp.tanh\(.*\)", row)


def test_an_output_of_the_batchs_shape_is_neither_the_batch_nor_state(visit, leaking):
    page, found = visit(leaking), []
    for source in ("x = jnp.ones((1024, 512))", "denoised = jnp.tanh"):
        row = page.locator("#by-line details", has_text=source).last
        row.locator("summary").click()
        found.append(" ".join(row.locator(".holding").first.inner_text().split()))
    assert found[0].endswith("f32[1024,512] x inputs")
    assert found[1].endswith("f32[1024,512] \N{MULTIPLICATION SIGN}40 outputs")


def test_a_run_that_ran_out_of_memory_says_how_much_was_missing(visit, out_of_memory):
    page = visit(out_of_memory)
    assert page.texts("header p .alarm") == ["The run ran out of memory."]
    assert "Error" not in page.inner_text("header")
    missing = figures(page, "header")["Missing"]
    # The limit is rounded to pages.
    assert parse_size(missing, "size") == pytest.approx(64 * MIB, abs=2 * MIB)
    assert page.inner_text("#refusal h2").endswith(f": {missing} short.")
    assert "jnp.tile(held, 24)" in page.texts("#refusal .row")[0]


def test_offloading_shows_both_tiers_and_the_waits(visit, offloading):
    page = visit(offloading)
    assert {"host memory", "the offload file"} <= set(page.texts("#timelines .note"))
    assert "is offloaded" in page.inner_text("#methods")
    assert "Waiting for copies" in figures(page, "#plan")
    page.click("text=The plan's choices")
    assert {"Prefetched", "Compute waits for a copy"} <= set(page.texts("#legend > span"))
    page.point("#timelines path.wait", 0, -4)
    assert "Compute waited" in page.tip()

    device = page.picture("#address-map")
    page.select_option("#map-tier", label="the offload file")
    assert page.picture("#address-map") != device
    page.click("#last-step")
    page.wait_for_drawing()
    page.mouse.click(*page.place("#timelines .chart:last-child .pointer", 0.5))
    assert page.inner_text("#flame-title") == "Flame graph of the offload file"


def test_a_recording_with_gaps_marks_them(visit, with_gaps):
    page = visit(with_gaps)
    assert "too long to keep whole" in page.inner_text("#memory")
    assert "A gap in the recording" in page.texts("#legend > span")
    page.point("#timelines path.gap", 0)
    assert "The recording has a gap after this" in page.tip()


def test_names_from_the_users_code_stay_text(visit, tmp_path):
    body = "return jnp.sin(jnp.sin(x @ x) @ x).sum()"
    source = f"def step(x):\n    with jax.named_scope({MARKUP!r}): {body}"
    path, names = tmp_path / "<b onclick=alert(3)>.py", {"jax": jax, "jnp": jnp}
    path.write_text(source)
    exec(compile(source, path, "exec"), names)
    with profile(tmp_path / "<i>") as recording:
        step, x = jax.jit(jax.grad(names["step"])), np.ones((256, 256), np.float32)
        kept = [step(x) for _ in range(5)]
        recording.note(classes=[MARKUP], confusion_matrix=[[len(kept)]], network=MARKUP)
    page = visit(tmp_path / "<i>")
    page.locator("#inside .chart").last.press("ArrowUp")
    assert path.name in page.tip()
    page.click("#flames >> text=By scope")
    assert page.inner_text("h1") == "<i>"
    assert MARKUP in page.inner_text("#growth")
    assert page.inner_text("#confusion th") == MARKUP
    assert page.locator("img, b[onclick]").count() == 0
    assert page.locator("script").count() == 3
