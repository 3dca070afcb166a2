"""The page of `braid report`, in headless Chromium. BRAID_SCREENSHOTS names a folder for a picture of each test."""

import math
import os
import shutil
from pathlib import Path

import pytest
from runs import steps, write_run

BLUE, ORANGE, BLUE_IN_DARK = (0x2A, 0x6F, 0xDB), (0xE8, 0x71, 0x0A), (0x62, 0xA0, 0xFF)  # of the first two runs

# For each column of a canvas, the mean height of its pixels of one colour, or null.
TRACE = """(canvas, colour) => {
  const { width, height, data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const matches = (at) => data[at + 3] > 150 && colour.every((c, i) => Math.abs(data[at + i] - c) < 6);
  return Array.from({ length: width }, (_, x) => {
    const ys = Array.from({ length: height }, (_, y) => y).filter((y) => matches(4 * (y * width + x)));
    return ys.length ? ys.reduce((a, b) => a + b) / ys.length : null;
  });
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is missing: scripts/test --all installs it")
    program = shutil.which("chromium") or pytest.skip("Chromium is missing: scripts/test --all installs it, as root")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def show(browser, braid, tmp_path, request):
    """Opens the report of some runs. Any error of the page's, or any request beside its own file, fails the test."""
    page = browser.new_page(viewport={"width": 1300, "height": 900}, offline=True)
    path, faults = tmp_path / "page.html", []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: message.type != "error" or faults.append(message.text))
    page.on("request", lambda asked: asked.url == path.as_uri() or faults.append(asked.url))

    def open_report(*arguments):
        braid("report", *arguments, "--output", path)
        page.goto(path.as_uri())
        return page

    yield open_report
    if folder := os.environ.get("BRAID_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{request.node.name}.png", full_page=True)
    page.close()
    assert not faults


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def trace(page, metric, colour):
    settle(page)
    return page.locator(f'[data-metric="{metric}"] canvas').evaluate(TRACE, list(colour))


def drawn(heights):
    return [height for height in heights if height is not None]


def hover(page, canvas, across, down=0.5):
    """The tooltip's rows, at shares of a canvas's width and height."""
    box = page.locator(canvas).bounding_box()
    page.locator(canvas).scroll_into_view_if_needed()
    settle(page)
    page.locator(canvas).hover(position={"x": across * (box["width"] - 1), "y": down * box["height"]})
    return [line.split("\t") for line in page.locator("#tooltip").inner_text().strip("\n").split("\n")]


def click(page, text):
    page.get_by_role("button", name=text, exact=True).first.click()
    settle(page)


def test_curves_values_and_controls(show, tmp_path):
    falling = steps(30, lm_loss=lambda i: 2.0 ** (10 - i / 3), tokens_seen=lambda i: 1000 * i)
    first = write_run(tmp_path / "falling", falling, pattern="G-*E/*-", parameters=1_250_000, iterations=40)
    page = show(first, write_run(tmp_path / "level", steps(30, lm_loss=lambda i: 300, tokens_seen=lambda i: 10 * i)))
    assert page.locator(".pattern").first.inner_text().split() == [*"G-*E", "MTP", "1", *"*-"]
    assert page.locator("#overview tr").nth(1).inner_text().split()[-6:] == ["1.25M", "30", "of", "40", "30K", "1.0000"]
    loss = '[data-metric="lm_loss"] canvas'
    assert hover(page, loss, 1)[1:] == [["falling", "30", "1"], ["level", "30", "300"]]

    def middle_between_ends():
        heights = drawn(trace(page, "lm_loss", BLUE))
        return (heights[len(heights) // 2] - heights[0]) / (heights[-1] - heights[0])

    assert middle_between_ends() == pytest.approx(1 / (1 + 2 ** (-29 / 6)), abs=0.02)
    click(page, "log")
    assert middle_between_ends() == pytest.approx(0.5, abs=0.02)  # an exponential is now a straight line

    click(page, "tokens")
    assert hover(page, loss, 1)[1:] == [["falling", "30K", "1"]]
    click(page, "step")
    box = page.locator(loss).bounding_box()
    page.drag_and_drop(loss, loss, source_position={"x": 1, "y": 50}, target_position={"x": box["width"] / 2, "y": 50})
    assert hover(page, loss, 1)[1][1] in ("14", "15")
    click(page, "reset zoom")
    assert hover(page, loss, 1)[1][1] == "30"

    assert len(drawn(trace(page, "lm_loss", ORANGE))) > 900
    click(page, "level")
    assert not drawn(trace(page, "lm_loss", ORANGE))

    page.emulate_media(color_scheme="dark")
    assert len(drawn(trace(page, "lm_loss", BLUE_IN_DARK))) > 900
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(16, 19, 24)"
    click(page, "light theme")
    assert len(drawn(trace(page, "lm_loss", BLUE))) > 900

    page.set_viewport_size({"width": 380, "height": 700})
    assert len(trace(page, "lm_loss", BLUE)) < 380
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_every_part_of_a_run_is_shown(show, tmp_path):
    def layers(step):
        return {f"decoder.layers.{n}": {"expert_load": [10, 10, 10, 10 + 20 * n * (step - 1)]} for n in (1, 3)}

    numbers = ["lm_loss", "validation_loss", "learning_rate", "grad_norm", "tokens_per_second", "reward", "eval_reward"]
    metrics = dict.fromkeys([*numbers, "own"], float)
    lines = steps(2, **metrics, mfu=lambda i: i / 5, mtp_loss=lambda i: [3, 4], layers=layers)
    lines[0]["initial_eval_reward"] = 0.125
    rollouts = [{"rollout": n, "prompt": f"p{n}", "responses": [{"text": f"r{n}", "reward": n}]} for n in (1, 2)]
    page = show(write_run(tmp_path / "run", lines, rollouts=rollouts))
    page.get_by_text("Other metrics (1)").click()
    for metric in (*metrics, "mfu", "mtp_loss"):
        assert len(drawn(trace(page, metric, BLUE))) > 100, metric
    assert hover(page, '[data-metric="mfu"] canvas', 1)[1] == ["run", "2", "40%"]
    assert hover(page, '[data-metric="mtp_loss"] canvas', 1)[2] == ["depth 2 of run", "2", "4"]
    assert hover(page, '[data-metric="eval_reward"] canvas', 0)[1] == ["run", "0", "0.125"]

    heat_map = ".experts canvas"
    assert hover(page, heat_map, 0.25, 0.55) == [["layer 3, expert 3"], ["2.8\u00d7 the mean: 70 tokens a step"]]
    colour_at = "(canvas, x) => [...canvas.getContext('2d').getImageData(x, 40, 1, 1).data]"
    idle, busy = (page.locator(heat_map).evaluate(colour_at, x) for x in (80, 300))
    assert idle[2] > idle[0] + 50 and busy[0] > busy[2] + 50
    page.locator(".experts input").fill("0")
    assert hover(page, heat_map, 0.25, 0.55)[1] == ["1\u00d7 the mean: 10 tokens a step"]

    assert page.locator(".rollouts pre").all_inner_texts() == ["p2", "r2"]
    page.locator(".rollouts input").fill("0")
    assert page.locator(".rollouts pre").all_inner_texts() == ["p1", "r1"]


def test_text_from_a_run_stays_text(show, tmp_path):
    text = "<!--<script></script><b id=markup onclick=1>{{data}} &amp; \"'\\ \u2028\U0001f600"
    lines = steps(2, **{text: float, "__proto__": float}, layers=lambda i: {text: {"expert_load": [1], text: 2}})
    rollouts = [{"prompt": text, "label": text, "responses": [{"text": text}]}]
    run = write_run(tmp_path / "run", lines, {text: text}, rollouts, pattern=text, device=text)
    page = show(run, "--labels", text, "--title", text)
    page.get_by_text("Other metrics (2)").click()
    hover(page, "details canvas >> nth=0", 1)
    for place in ("h1", "#legend", ".name", "details h3", ".rollouts pre", ".options td", "option", "#tooltip"):
        assert any(text in shown for shown in page.locator(place).all_text_contents()), place
    assert page.locator("#markup").count() == 0 and page.locator("script").count() == 2


def test_missing_and_broken_values(show, tmp_path):
    losses = {40: 1e30} | dict.fromkeys(range(100, 150)) | {120: math.inf}
    lines = steps(300, lm_loss=lambda i: losses.get(i, 2 + i % 3), grad_norm=lambda i: None, kl=lambda i: -1)
    runs = [write_run(tmp_path / "broken", lines), write_run(tmp_path / "empty", [], pattern="*-", iterations=5)]
    page = show(*runs, write_run(tmp_path / "single", steps(1, lm_loss=float, elapsed_seconds=float)))
    loss = '[data-metric="lm_loss"]'
    assert "50 values not finite" in page.locator(loss).inner_text()
    assert hover(page, f"{loss} canvas", 0.44)[1][2] == "not finite"
    page.locator("#smoothing").fill("1")
    assert hover(page, f"{loss} canvas", 0.8)[1][3] == "3"  # the mean of three steps, long after the spike
    heights = trace(page, "lm_loss", BLUE)
    assert 50 < heights[int(0.8 * len(heights))] < 220  # which has not pressed the curve to the floor
    assert max(drawn(heights[int(0.4 * len(heights)) : int(0.5 * len(heights))])) < 10  # only the crosses

    for name in ("outliers", "log x", "time"):
        for button in page.get_by_role("button", name="log", exact=True).all():
            button.click()
        click(page, name)
    assert "for want of elapsed_seconds: broken" in page.locator(loss).inner_text()
    assert "No step has ended yet" in show(runs[1]).locator("main").inner_text()


def test_a_hundred_thousand_steps(show, tmp_path):
    names = ("grad_norm", "learning_rate", "tokens_per_second", "mfu")
    lines = steps(100_000, **dict.fromkeys(names, math.cos), lm_loss=lambda i: 9 if i == 54_321 else 2 + i % 2)
    page = show(write_run(tmp_path / "long", lines))
    count_strokes = """() => {
      const lineTo = CanvasRenderingContext2D.prototype.lineTo;
      window.strokes = 0;
      CanvasRenderingContext2D.prototype.lineTo = function (x, y) { strokes++; lineTo.call(this, x, y); };
    }"""
    page.evaluate(count_strokes)
    click(page, "outliers")
    assert 0 < page.evaluate("strokes") < 40_000  # for half a million points
    page.locator("#smoothing").fill("0")
    heights = trace(page, "lm_loss", BLUE)
    spike = heights.index(min(drawn(heights)))  # thinning has kept the one step that matters
    step = hover(page, '[data-metric="lm_loss"] canvas', spike / len(heights))[1][1]
    assert abs(int(step.replace(",", "")) - 54_321) < 300
