"""What `tilewright dashboard` puts on its page. `test_dashboard_in_browser.py` looks at the page itself."""

import json
import re
from dataclasses import asdict, replace
from itertools import product

import pytest

from tilewright.kernels.gpu import H100
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.problem import Problem
from tilewright.results import Home, Key
from tilewright.results.dashboard.knobs import importance
from tilewright.results.dashboard.roofline import roof
from tilewright.results.files import StoreWarning
from tilewright.results.runs import Measurement, Run
from tilewright.results.searches import Trace, Trial

PROBLEM = Problem.of(16, 4096, 1024)
ROW = Measurement(PROBLEM, "decode", time_us=10.0, torch_us=12.0, config=PortableConfig())
TRACE = Trace(Key(H100.name, PROBLEM), (Trial(PortableConfig(), 10.0),))


def run(label, day=1, rows=(ROW,)):
    return Run(label, H100, rows, measured_at=f"2026-01-{day:02}T00:00:00+00:00")


@pytest.fixture
def dashboard(command, shipped, tmp_path, monkeypatch):
    """Runs the command, and returns the page's data and the remarks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tilewright.results.dashboard.page.get_plotlyjs", str)  # 5 MB that nothing here runs

    def write(*words):
        status, out, err = command("dashboard", *words)
        assert (status, out) == (0, "dashboard.html\n"), err
        page = (tmp_path / "dashboard.html").read_text(encoding="utf-8")
        return json.loads(re.search('type="application/json">(.*?)</script>', page)[1]), err

    return write


def labels(data):
    return [shown["label"] for shown in data["runs"]]


def test_with_nothing_to_show_it_says_so_and_writes_nothing(command, shipped, home, tmp_path):
    status, _, err = command("dashboard", "-o", tmp_path / "page.html")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert f"{home} holds no run, tuned record or search, and this installation ships no measurements" in err
    assert "show: this installation ships no measurements" in command("dashboard", "--shipped").err


def test_with_searches_alone_it_says_that_there_are_no_speed_ups(dashboard, home):
    TRACE.save(Home.at(home).traces)
    data, err = dashboard()
    assert (data["runs"], len(data["searches"]), "shows no speed-ups" in err) == ([], 1, True)


def test_the_shipped_runs_stand_in_until_the_user_has_one(dashboard, shipped, home, record):
    run("small", 2).save(shipped.runs)
    run("full", 1, (ROW, ROW)).save(shipped.runs)
    Home.at(home).store.add(record(replayed=True))
    data, err = dashboard()
    assert (labels(data), data["shipped_runs"]) == (["full", "small"], True)
    assert f"shows the shipped ones, from an {H100.name}" in err
    run("first", 3).save(Home.at(home).runs)
    run("second", 4).save(Home.at(home).runs)
    data, err = dashboard()
    assert (labels(data), data["shipped_runs"], err) == (["second", "first"], False, "")
    assert labels(dashboard("--shipped")[0]) == ["full", "small"]


def test_tuning_alone_fills_the_page_with_the_records_in_use(dashboard, store, record):
    store.add(record(2048, 40.0, 20.0), record(16, 10.0, 80.0), record(16, 11.0), record(64, stages=99))
    store.add(record(key=replace(record().key, sm_limit=100), versions={"torch": "2.10"}, torch_us=None))
    (shown,) = dashboard()[0]["runs"]
    rows = [(row["m"], row["group"], row["over_torch"], row["origin"]) for row in shown["rows"]]
    assert sorted(rows) == [
        (16, "M up to 16", 8.0, "tuned on 2026-01-01"),
        (16, "sm_limit=100", None, "tuned on 2026-01-01, torch 2.10"),
        (2048, "M over 1024", 0.5, "tuned on 2026-01-01"),
    ]
    assert (shown["label"], shown["overall"]["over_torch"]) == ("tuned records", pytest.approx(2.0))


def test_named_runs_are_compared_with_the_last_as_the_new_one(dashboard, tmp_path):
    old = run("old", 9).write(tmp_path / "old.json")
    new = run("new", 1, (replace(ROW, time_us=11.0),)).write(tmp_path / "new.json")
    data, _ = dashboard(old, new)
    (baseline,) = data["runs"][0]["baselines"]
    assert (labels(data), baseline["run"], baseline["problems"][0]["verdict"]) == (["new", "old"], 1, "slower")


def test_a_file_of_the_home_that_cannot_be_read_costs_only_itself(dashboard, home, store):
    run("good").save(Home.at(home).runs)
    (Home.at(home).runs / "cut.json").write_text("{")
    store.path.write_text('{"format":2}\n')
    with pytest.warns(StoreWarning) as warned:
        assert labels(dashboard()[0]) == ["good"]
    assert ["cut.json" in str(warned[0].message), "format 2" in str(warned[1].message)] == [True, True]


def test_pytest_benchmark_s_json_gives_a_run_and_host_timings(dashboard, tmp_path):
    stats = {"median": 5e-6, "min": 4e-6, "iqr": 1e-6, "rounds": 9}
    on_gpu = {"tilewright": {"gpu": asdict(H100), "measurement": ROW.to_json()}}
    benchmarks = [{"name": name, "stats": stats, "extra_info": extra} for name, extra in [("g", on_gpu), ("h", {})]]
    saved = tmp_path / ".benchmarks" / "Linux-CPython" / "0001_main.json"
    saved.parent.mkdir(parents=True)
    saved.write_text(json.dumps({"benchmarks": benchmarks, "datetime": "2026-01-01T00:00:00+00:00"}))
    data, _ = dashboard(".benchmarks")
    assert (labels(data), data["runs"][0]["overall"]["over_torch"]) == (["0001_main"], pytest.approx(1.2))
    assert [(timing["name"], timing["median_us"]) for timing in data["host"]] == [("h", pytest.approx(5))]


@pytest.mark.parametrize(
    ("content", "reason"),
    [("m,n,k", "Expected JSON"), ("[]", "not an object"), ('{"benchmarks": [{}]}', "'stats' is missing")],
)
def test_a_named_file_of_another_kind_is_refused(command, tmp_path, content, reason):
    (tmp_path / "other.json").write_text(content)
    status, _, err = command("dashboard", tmp_path / "other.json", "-o", tmp_path / "page.html")
    assert (status, reason in err, "other.json" in err) == (2, True, True)


def test_the_output_cannot_replace_a_run(command, tmp_path):
    path = run("kept").write(tmp_path / "run.json")
    assert command("dashboard", path, "-o", path).status == 2
    assert Run.read(path) == run("kept")


def test_the_roof_is_the_slower_of_memory_and_arithmetic():
    thin, square = Problem.of(1, 4096, 4096), Problem.of(4096, 4096, 4096)
    assert roof(thin, H100).least_us(thin) == pytest.approx(2 * (4096**2 + 2 * 4096) / 3.35e6)
    assert roof(square, H100).least_us(square) == pytest.approx(2 * 4096**3 / 989e6)
    assert roof(thin, replace(H100, name="Another card")) is None


def test_only_the_knob_that_sets_the_time_matters():
    trials = [Trial(PortableConfig(tile_m=m, stages=s), 1000 / m) for m, s in product((32, 64, 128), (3, 4, 6))]
    assert importance([*trials, Trial(PortableConfig(), failure="it hung")]) == pytest.approx(
        {"tile_m": 1, "stages": 0}
    )
    assert importance(trials[2:5]) == {}
