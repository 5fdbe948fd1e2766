"""The HTML report, in headless Chromium."""

import collections
import re
from pathlib import Path

import pytest
from harness.made_up import manifest, session
from harness.made_up_model import transformer
from harness.tools import real_traces
from jax.profiler import ProfileData

# The rows of the heat map, from the top, in which the middle column is drawn in a strong red.
HOT_ROWS = """() => {
  const canvas = document.querySelector("canvas");
  const pixels = canvas.getContext("2d").getImageData(canvas.width * 0.44, 0, 1, canvas.height).data;
  return [...Array(canvas.height).keys()].filter((y) => pixels[4 * y] - pixels[4 * y + 2] > 100);
}"""
# Each bar of the timeline: its lane, its class, its tooltip, its label, and its share of the width.
BARS = """() => [...document.querySelectorAll(".lane i")].map((bar) =>
  [bar.parentNode.title, bar.className, bar.title, bar.textContent, parseFloat(bar.style.width) / 100])"""
# Text that lies outside the window, or outside a box that would hide it.
OUT_OF_SIGHT = """() => [...document.querySelectorAll("h1, p, dd, th, td, button, input, select, .legend")]
  .filter((item) => item.getBoundingClientRect().right > item.closest("section").getBoundingClientRect().right
    || item.scrollWidth > item.clientWidth + 1)
  .map((item) => item.textContent)"""
TIME = r"([\d.]+) (µs|ms|s)"


def nanoseconds(text):
    """Every time in a text."""
    return [float(value) * {"µs": 1e3, "ms": 1e6, "s": 1e9}[unit] for value, unit in re.findall(TIME, text)]


def listed(page):
    return [row.get_attribute("data-name") for row in page.locator("#hosts tr[data-name]:visible").all()]


def chosen(page):
    return page.inner_text("#timeline [aria-current]"), page.inner_text("#step-title")


@pytest.fixture
def show(sliceprof, browser, tmp_path):
    page, trouble = browser.new_page(reduced_motion="reduce"), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: "/report.html" in request.url or trouble.append(request.url))

    def open_report(folder, *flags):
        assert sliceprof("report", folder, "--html", tmp_path / "report.html", *flags).status == 0
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert trouble == []


@pytest.fixture
def troubled(tmp_path):
    """66 hosts in 3 slices. Host 18 loads slowly, 17 computes slowly, and 50 stops once, on step 112."""
    folder = session(
        tmp_path / "s",
        hosts=66,
        steps=24,
        device="tpu",
        name="llama-train-{}",
        load=lambda host, step: 30 * (host == 18) + 500 * ((host, step) == (50, 12)),
        compute=lambda host, _: 18 * (host == 17),
    )
    clock = {"clock_offset_us": -12_345, "clock_uncertainty_us": 35, "start_delay_us": 120}
    manifest(folder, [{"name": f"llama-train-{host}", "slice": host // 22, **clock} for host in range(66)])
    return folder


def test_the_page_leads_with_the_finding_and_draws_the_wait(show, tmp_path):
    folder = session(tmp_path / "s", load=lambda host, _: 30 * (host == 2))
    clock = {"clock_offset_us": 40_000, "clock_uncertainty_us": 35}
    busy = {"name": "w-4", "outcome": "busy", "message": "another session holds the profiler"}
    manifest(folder, [*({"name": f"w-{host}", **clock} for host in range(4)), busy])
    page = show(folder)

    assert page.inner_text("h1").startswith("w-2 holds the job up by 30.0 ms")
    assert nanoseconds(page.inner_text("#split")) == pytest.approx([70e6, 32.5e6, 27.5e6], rel=0.02)
    waits = [block.bounding_box()["width"] for block in page.locator("#timeline .lane .wait").all()]
    assert [wait / waits[2] for wait in waits] == pytest.approx([4, 4, 1, 4], rel=0.05)
    assert page.locator(".lane .cause").get_attribute("title") == "load_batch 50.0 ms"
    rows = page.locator("#hosts tbody tr").all_inner_texts()
    assert "w-2" in rows[0] and "40.0 ms ± 35 µs" in rows[0]
    assert "busy" in rows[1] and "another session" in rows[1]


def test_every_label_is_true_of_a_real_tpu_trace(show):
    trace = Path(real_traces(), "tpu-v6e-inference.xplane.pb")
    durations = collections.defaultdict(list)
    for plane in ProfileData.from_file(str(trace)).planes:
        for event in (event for line in plane.lines for event in line.events):
            durations[plane.name, event.name.split(" = ")[0].lstrip("%")].append(event.duration_ns)
    page, names = show(trace), set()

    page.locator("canvas").press("Home")
    for _ in range(99):
        step, *parts = nanoseconds(page.inner_text("#step-figures"))
        assert sum(parts) == pytest.approx(step, rel=0.01)
        for lane, _, title, label, width in page.evaluate(BARS):
            plane = lane if lane.startswith("/device:") else "/host:CPU"
            if many := re.fullmatch(r"(\d+ short \w+) within .*; the longest is (.*)", title):
                assert label in ("", many[1]) and durations[plane, many[2]]
                continue
            name, (length, *inside) = re.split(f" {TIME}", title)[0], nanoseconds(title)
            assert any(true == pytest.approx(length, rel=0.005, abs=10) for true in durations[plane, name]), (
                title
            )
            assert width * step == pytest.approx((inside or [length])[0], rel=0.02, abs=step / 1000), title
            assert title.startswith(label.removesuffix(" in all"))
            names.add(name)
        page.locator("canvas").press("ArrowRight")

    assert {"copy-done", "copy-done.2", "copy-done.4", "copy-done.5", "broadcast_add_fusion"} <= names
    step, *parts = nanoseconds(page.inner_text("#hosts tbody tr"))
    assert sum(parts) == pytest.approx(step, rel=0.01)
    assert page.locator("#ops tbody tr:has(.wait) th").all_inner_texts() == ["all-reduce"]
    assert page.locator("#ops tbody tr:has(.copies) th").first.inner_text() == "copy-done.4"


def test_every_finding_and_every_slow_host_can_be_read_and_opened(show, troubled):
    page = show(troubled)

    assert page.locator("#findings b").all_inner_texts() == ["Slow host", "Pause"]
    assert page.locator("#heat .slow").all_inner_texts() == [f"llama-train-{host}" for host in (18, 17, 50)]
    second = page.inner_text("#hosts [data-name=llama-train-17]")
    assert re.search(r"18.0 ms a step; late on 2\d of 24 steps. Cause: dot.1", second)
    assert page.inner_text("#heat-top") == "60.0 ms or more; the most is 500 ms"
    assert chosen(page)[0] == "llama-train-18"

    page.click("#findings li:nth-child(2) a")
    assert chosen(page) == ("llama-train-50", "Step 112")
    assert page.get_attribute(".track.chosen .cause", "title") == "load_batch 520 ms"
    page.click("#hosts [data-name=llama-train-17] a")
    assert page.get_attribute(".track.chosen .cause", "title") == "dot.1 88.0 ms"

    page.locator("canvas").click(position={"x": 3, "y": 2})
    first = chosen(page)
    assert first[0] == "llama-train-0" and first[1] in ("Step 100", "Step 101")
    address = page.url
    page.go_back()
    assert chosen(page)[0] == "llama-train-17"
    page.goto("about:blank")
    page.goto(address)
    assert chosen(page) == first
    page.goto(address.split("#")[0] + "#host=gone&step=7&finding=9&show=x&sort=y&group=z")
    page.reload()
    assert "“gone”" in page.inner_text("#step-figures") and "Step 7 is not" in page.inner_text(
        "#step-figures"
    )


def test_the_table_sorts_groups_and_filters(show, troubled):
    page = show(troubled, "--peers", "0-32,33-65")

    page.click("th[data-sort=compute] button")
    assert listed(page)[0] == "llama-train-17"
    page.click("th[data-sort=host] button")
    assert listed(page)[8:11] == ["llama-train-8", "llama-train-9", "llama-train-10"]
    for group, sizes in [("slice", ["22 hosts"] * 3), ("role", ["33 hosts"] * 2)]:
        page.select_option("#group", group)
        assert [text.split(" · ")[1] for text in page.locator("tr.group").all_inner_texts()] == sizes
    for text, count in [("Llama ", 66), ("TRAIN_65", 1), ("slice 1", 22), ("65 llama, -64", 2), ("pause", 1)]:
        page.fill("#filter", text)
        assert len(listed(page)) == count, text
    page.reload()
    assert listed(page) == ["llama-train-50"]
    page.fill("#filter", "gemma")
    assert page.inner_text("#no-hosts").startswith("No host matches “gemma”")


def test_it_works_by_keyboard_in_a_narrow_window(show, troubled):
    page = show(troubled)
    page.set_viewport_size({"width": 700, "height": 800})
    page.reload()

    assert page.evaluate(OUT_OF_SIGHT) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 700
    for key in ["Tab", "Tab", "Enter"]:
        page.keyboard.press(key)
    assert chosen(page) == ("llama-train-50", "Step 112")
    assert page.inner_text(":focus") == "Step 112"
    for key in ["Shift+Tab", "ArrowDown", "ArrowRight"]:
        page.keyboard.press(key)
    assert chosen(page) == ("llama-train-51", "Step 113")
    page.locator("#step-detail summary").press("Enter")
    assert "dot.1 70.0 ms" in page.inner_text("#step-detail ol")


def test_one_slow_host_stands_out_among_2304_in_a_page_of_bounded_size(show, tmp_path):
    page = show(session(tmp_path / "s", hosts=2304, steps=9, load=lambda host, _: 30 * (host == 1500)))
    canvas = page.locator("canvas")
    hot, height = page.evaluate(HOT_ROWS), canvas.bounding_box()["height"]

    assert (tmp_path / "report.html").stat().st_size < 8e6
    assert height <= 420
    assert len(hot) >= 3 and hot[0] / height == pytest.approx(1500 / 2304, abs=0.02)
    assert page.locator("#heat .slow").all_inner_texts() == ["w-1500"]
    canvas.click(position={"x": 50, "y": hot[1]})
    page.reload()
    assert {"w-1499", "w-1500", "w-1501"} <= set(page.locator("#heat .name").all_inner_texts())
    assert page.locator("#hosts a:not([tabindex='-1'])").count() == 1
    page.locator("#hosts a").first.press("ArrowDown")
    assert page.inner_text(":focus") == "w-0"
    assert page.locator("#hosts tbody tr:visible").count() < 100
    page.locator("#hosts .scroll").evaluate("box => box.scrollTo(0, box.scrollHeight)")
    page.locator("#hosts [data-name=w-50]").wait_for()

    page.fill("#filter", "w-2303")
    page.click("#hosts tbody tr:not([hidden]) a")
    assert page.locator(".track.chosen .wait").count() == 1
    page.locator("canvas").press("End")
    page.locator("#step-before").click()
    assert "not embedded" in page.inner_text(".track.chosen")
    page.click(".track.chosen button")
    assert page.locator(".track.chosen .wait").count() == 1


def test_names_from_traces_stay_text(show, tmp_path):
    name, event = '<!--<script>"&é{}', '</script>"><img src=x onerror=f()>'
    page = show(session(tmp_path / "<u>", name=name, event=event, load=lambda host, _: 30 * (host == 1)))

    assert name.format(1) in page.inner_text("h1") and event in page.inner_text("h1")
    assert page.locator("#heat .slow").inner_text() == name.format(1)
    assert page.get_attribute(".lane .cause", "title").startswith(event)
    page.click("#hosts tbody tr:last-child a")
    page.reload()
    assert chosen(page)[0] == name.format(3)
    assert page.locator("img, u").count() == 0


def test_a_session_without_steps_still_gives_a_page(show, tmp_path):
    page = show(session(tmp_path / "s", steps=1, markers=False))

    assert page.inner_text("h1").startswith("Cannot tell")
    assert page.locator("h2").all_inner_texts() == ["Hosts", "Top ops"]
    assert page.locator("#ops tbody tr:has(.wait) th").all_inner_texts() == ["psum.2"]


def metric(page):
    return page.inner_text("#heat-metrics [aria-pressed=true]")


def test_the_heat_map_keeps_its_metric_as_the_choice_moves(show, tmp_path):
    page = show(session(tmp_path / "s", load=lambda *_: 60))
    for move in [
        lambda: page.locator("canvas").click(),
        lambda: page.locator("canvas").press("ArrowUp"),
        lambda: page.click("#step-after"),
        lambda: page.click("#hosts [data-name=w-3] a"),
    ]:
        page.goto(page.url.split("#")[0])
        move()
        assert metric(page) == "Other"


def test_hosts_with_no_trace_keep_their_place_and_their_slice(show, tmp_path):
    folder = session(tmp_path / "s", hosts=6)
    (folder / "w-4.xplane.pb").unlink()
    targets = [{"name": f"w-{host}", "slice": host // 3} for host in range(6)]
    targets[4] |= {"outcome": "busy", "message": "another session holds the profiler"}
    manifest(folder, targets)
    page = show(folder)

    labels = sorted(page.locator("#heat .name").all(), key=lambda label: label.bounding_box()["y"])
    assert [label.inner_text() for label in labels] == [f"w-{host}" for host in range(6)]
    assert page.locator("#heat-hatching i").bounding_box()["y"] == pytest.approx(
        labels[4].bounding_box()["y"], abs=8
    )
    page.click("#hosts [data-name=w-3] a")
    page.locator("canvas").press("ArrowDown")
    assert chosen(page)[0] == "w-5"
    for text, found in [
        ("slice 1", ["w-4", "w-3", "w-5"]),
        ("no trace", ["w-4"]),
        ("another session", ["w-4"]),
    ]:
        page.fill("#filter", text)
        assert listed(page) == found


def test_only_the_chosen_findings_cause_is_outlined(show, tmp_path):
    page = show(session(tmp_path / "s", compute=lambda host, _: 40 * (host == 1)))
    outlined = page.locator(".lane .cause")

    assert page.locator("#findings b").all_inner_texts() == ["Slow host", "Host-bound"]
    assert [bar.get_attribute("title") for bar in outlined.all()] == ["dot.1 110 ms"]
    page.click("#findings li:nth-child(2) a")
    assert [bar.get_attribute("title") for bar in outlined.all()] == ["load_batch 20.0 ms"] * 4


def test_a_printed_page_keeps_its_bars_and_every_host(show, troubled):
    page = show(troubled)
    page.emulate_media(media="print")

    assert page.locator(".stack i").first.evaluate("bar => getComputedStyle(bar).printColorAdjust") == "exact"
    assert page.locator("#hosts .scroll").evaluate("box => box.scrollHeight - box.clientHeight") == 0


def test_the_waits_of_a_pipeline_can_be_told_apart(show):
    page = show(Path(real_traces(), "bytedance/heavy-stage"))
    labels = set(page.locator(".lane .wait span").all_inner_texts())

    assert len(labels) > 1 and not any(label.startswith("nccl") for label in labels)


def test_the_flame_graph_draws_each_pass_and_opens_a_layer(show, tmp_path):
    page = show(transformer(tmp_path / "s"))

    def frames(name):
        return page.locator("#flame button").filter(has=page.get_by_text(name, exact=True))

    whole = page.locator("#flame").bounding_box()["width"]
    widths = [frame.bounding_box()["width"] for frame in frames("mlp").all()]
    assert widths == pytest.approx([whole * 20 / 90, whole * 40 / 90], rel=0.01)
    frames("mlp").last.click()
    page.reload()
    assert frames("dot_general").bounding_box()["width"] == pytest.approx(whole)
    assert "backward / layers_* / mlp · 40.0 ms a step" in page.inner_text("#flame-detail")
    frames("mlp").press("ArrowDown")
    assert "/src/model.py:12" in page.inner_text("#flame-detail")
    page.keyboard.press("Escape")
    assert frames("mlp").count() == 2
    assert "all-gather" in page.inner_text("#collectives tbody")
