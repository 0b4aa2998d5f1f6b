"""The page in headless Chromium, offline. Loading it is slow, so the tests share one. Its times are made up."""
# ruff: noqa: RUF001 (the page writes the multiplication sign)

import math
import shutil
from dataclasses import replace
from itertools import product

import pytest

from tilewright.kernels.gpu import H100
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.problem import Problem
from tilewright.results import Key
from tilewright.results.dashboard.page import render
from tilewright.results.dashboard.sources import HostTiming, Sources
from tilewright.results.runs import Measurement, Run
from tilewright.results.searches import Trace, Trial

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Needs `chromium` on PATH.")

LABEL = "</script><script>ran=1</script><!--<img src=x onerror='ran=1'> {{7*7}} &amp; \"é"
GROUP = "<b>x</b></script>"


def row(m, group, time_us, torch_us, **rest):
    problem, config = Problem.of(m, 4096, 4096), PortableConfig(tile_m=32 if m < 64 else 128)
    return Measurement(problem, group, 1, time_us, None, torch_us, torch_us / 1.1, config=config, **rest)


ROWS = (
    row(1, "decode", 12.0, 24.0, others_us={LABEL: 36.0}),
    row(16, "decode", 14.0, 28.0, error=0.002, torch_error=0.002),
    row(512, GROUP, 100.0, 50.0, origin=LABEL),
    row(4096, GROUP, 180.0, 360.0),
    Measurement(Problem.of(8, 8, 8, "int32"), "odd", unsupported=LABEL),
)
NEW = Run(LABEL, H100, ROWS, method=LABEL, versions={LABEL: LABEL})
OLD = Run("before", H100, (*ROWS[:2], replace(ROWS[2], time_us=50.0)))
BARE = Run("bare", replace(H100, name=LABEL), (Measurement(Problem.of(8, 8, 8), time_us=2.0, error=math.nan),))
TRIALS = [Trial(PortableConfig(tile_m=m, stages=s), 640 / m + s / 100) for m, s in product((16, 32, 64), (6, 4, 3))]
TRACES = [
    Trace(Key(H100.name, ROWS[0].problem), (Trial(PortableConfig(), failure=LABEL), *TRIALS), 12.0, LABEL, 500),
    Trace(Key(H100.name, ROWS[1].problem), (TRIALS[0],), replayed=True),
]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """The page, and everything that it has done wrong."""
    from playwright.sync_api import sync_playwright

    path = tmp_path_factory.mktemp("dashboard") / "page.html"
    timings = [HostTiming(LABEL, "0001", 5.0, 4.0, 1.0, 9)]
    path.write_text(render(Sources([NEW, OLD, BARE], traces=TRACES, host_timings=timings)), encoding="utf-8")
    faults = []
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        page = browser.new_page(offline=True)
        page.set_default_timeout(120_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url != path.as_uri() and faults.append(request.url))
        page.goto(path.as_uri())
        yield page, faults
        browser.close()


@pytest.fixture
def page(opened):
    page, faults = opened
    yield page
    assert faults == []
    if page.evaluate("$('run').selectedIndex"):
        page.select_option("#run", index=0)


def cells(page, table):
    return page.evaluate("id => [...$(id).tBodies[0].rows].map(row => [...row.cells].map(c => c.textContent))", table)


def plotted(page, selector, axis="y"):
    """The values of each of a chart's traces, once it has drawn something."""
    assert page.locator(f"{selector} .point, {selector} .js-line").count()
    return page.eval_on_selector(selector, f"chart => chart.data.map(trace => trace.{axis})")


def test_it_leads_with_the_answer_and_the_losses(page):
    assert page.inner_text("h1") == "Tilewright is 1.41× as fast as torch, and 1.29× as fast as the best cuBLASLt"
    groups = [[cell for cell in line[1:] if cell] for line in cells(page, "groups")]
    assert groups == [["2.00×", "1.82×"], ["1.00×", "0.91×"], []]
    assert cells(page, "losses") == [["512×4096×4096 bf16", "0.50×", "0.45×"]]
    assert page.locator(".tile", has_text="Unsupported").locator("b").inner_text() == "1"
    sections = ["Summary", "Runs", "Roofline", "Weights", "Problems", "Searches", "Comparison", "Host"]
    assert page.locator("nav a").all_inner_texts() == sections


def test_a_label_that_closes_the_script_stays_text(page):
    for place in ("#provenance", "#run", "#runs-table", "#tiles", "#table", "#search-note", "#host-table", "#method"):
        assert LABEL in page.text_content(place), place
    for place in ("#groups", "#roofline-chart .legend", "#share-chart", "#changes-chart"):
        assert GROUP in page.text_content(place), place
    page.evaluate("Plotly.Fx.hover('trials-chart', [{ curveNumber: 3, pointNumber: 0 }])")
    assert LABEL in page.locator("#trials-chart .hovertext").text_content()
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 3]


def test_the_charts_draw_the_run(page):
    _, _, large = plotted(page, "#roofline-chart")
    assert large == pytest.approx([2 * 512 * 4096**2 / 100e6, 2 * 4096**3 / 180e6])
    _, torch, ours, speedups = plotted(page, "#weight-charts .chart")
    assert (torch, ours, speedups) == ([24, 28, 50, 360], [12, 14, 100, 180], [2, 2, 0.5, 2])


def test_the_table_sorts_and_filters(page):
    def ms():
        return [int(line[0].split("×")[0]) for line in cells(page, "table")]

    assert str(ROWS[0].config) in cells(page, "table")[0]
    heading = page.locator("#table th button", has_text="Ours")
    heading.dispatch_event("click")
    assert ms() == [1, 16, 512, 4096, 8]  # by value, and what has no time is last
    heading.dispatch_event("click")
    assert ms() == [4096, 512, 16, 1, 8]
    page.fill("#filter", "32×64 BF16")
    assert (ms(), page.inner_text("#shown")) == ([16, 1], "2 of 5 problems")
    page.fill("#filter", "")
    page.select_option("#group", label=GROUP)
    assert ms() == [4096, 512]
    page.check("#only-losses")
    assert ms() == [512]
    page.uncheck("#only-losses")


def test_each_search_shows_how_it_converged_and_what_mattered(page):
    assert plotted(page, "#trials-chart")[1] == [None, *(trial.time_us for trial in TRIALS)]
    assert plotted(page, "#convergence-chart")[0][-1] == 0
    assert plotted(page, "#knobs-chart")[0] == ["tile_m", "stages"]
    assert "1 of them replayed" in page.inner_text("#searches-note")
    page.select_option("#search", label="16×4096×4096 bf16 (replayed)")
    assert plotted(page, "#trials-chart")[1] == [TRIALS[0].time_us]
    page.select_option("#search", index=0)


def test_two_runs_are_compared(page):
    verdict = "1 regression and 0 improvements, on 3 shared problems; that run was timed in another way"
    assert page.inner_text("#verdict") == verdict
    assert cells(page, "changes") == [["512×4096×4096 bf16", GROUP, "slower", "50.00", "100.0", "+100%", "3.0%"]]


def test_a_run_with_no_peer_on_an_unknown_card_claims_nothing(page):
    page.select_option("#run", index=2)
    assert page.inner_text("h1") == "No problem of this run was raced against a peer"
    assert "not finite" in page.inner_text("#tiles")
    assert "no roof is drawn" in page.inner_text("#roofline-note")
    assert not {"Weights", "Comparison"} & {*page.locator("nav a").all_inner_texts()}


def test_it_fits_a_narrow_window(page):
    size = page.viewport_size
    page.set_viewport_size({"width": 420, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 420", timeout=60_000)
    page.set_viewport_size(size)
