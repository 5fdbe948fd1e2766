"""The HTML report, in headless Chromium."""

import pytest
from harness import need
from harness.made_up import manifest, session
from playwright.sync_api import sync_playwright

# The rows of the heat map, from the top, in which the middle column is drawn in a strong red.
HOT_ROWS = """() => {
  const canvas = document.querySelector("canvas");
  const pixels = canvas.getContext("2d").getImageData(canvas.width * 0.45, 0, 1, canvas.height).data;
  return [...Array(canvas.height).keys()].filter((y) => pixels[4 * y] - pixels[4 * y + 2] > 100);
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"))


@pytest.fixture
def show(sliceprof, browser, tmp_path):
    page, trouble = browser.new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith("/report.html") or trouble.append(request.url))

    def open_report(folder):
        assert sliceprof("report", folder, "--html", tmp_path / "report.html").status == 0
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert trouble == []


def test_the_page_leads_with_the_finding_and_draws_the_wait(show, tmp_path):
    folder = session(tmp_path / "s", load=lambda host, _: 30 * (host == 2))
    clock = {"clock_offset_us": 40_000, "clock_uncertainty_us": 35}
    busy = {"name": "w-4", "outcome": "busy", "message": "another session holds the profiler"}
    manifest(folder, [*({"name": f"w-{host}", **clock} for host in range(4)), busy])
    page = show(folder)

    assert page.inner_text("h1").startswith("w-2 holds the job up by 30.0 ms")
    assert page.locator("h2").all_inner_texts() == [
        "Who is late, step by step",
        "A typical step",
        "Hosts",
        "Top ops",
    ]
    waits = [block.bounding_box()["width"] for block in page.locator("#timeline .lane .wait").all()]
    assert [wait / waits[2] for wait in waits] == pytest.approx([4, 4, 1, 4], rel=0.05)
    rows = page.locator("#hosts tbody tr").all_inner_texts()
    assert "w-2" in rows[0] and "40.0 ms ± 35 µs" in rows[0]
    assert "busy" in rows[1] and "another session" in rows[1]


def test_one_slow_host_stands_out_among_2304(show, tmp_path):
    page = show(session(tmp_path / "s", hosts=2304, steps=4, load=lambda host, _: 30 * (host == 1500)))
    canvas = page.locator("canvas")
    hot, height = page.evaluate(HOT_ROWS), canvas.bounding_box()["height"]

    assert height <= 420
    assert len(hot) >= 3 and hot[0] / height == pytest.approx(1500 / 2304, abs=0.02)
    assert page.locator("#heat .slow").all_inner_texts() == ["w-1500"]
    canvas.click(position={"x": 50, "y": hot[1]})
    assert {"w-1499", "w-1500", "w-1501"} <= set(page.locator("#heat .name").all_inner_texts())
    page.fill("#filter", "w-2303")
    assert page.locator("#hosts tbody tr:not([hidden])").count() == 1


def test_names_from_traces_stay_text(show, tmp_path):
    name, event = '<!--<script>"&{}', '</script>"><img src=x onerror=f()>'
    page = show(session(tmp_path / "<u>", name=name, event=event, load=lambda host, _: 30 * (host == 1)))

    assert name.format(1) in page.inner_text("h1") and event in page.inner_text("h1")
    assert page.locator("#heat .slow").inner_text() == name.format(1)
    assert page.locator("#timeline .lane .other").first.get_attribute("title").startswith(event)
    assert page.locator("img, u").count() == 0


def test_a_session_without_steps_still_gives_a_page(show, tmp_path):
    page = show(session(tmp_path / "s", markers=False))

    assert page.inner_text("h1").startswith("Cannot tell")
    assert page.locator("h2").all_inner_texts() == ["Hosts", "Top ops"]
