"""`tilewright bench models`, with small models on the CPU, and a clock that each compiler's steps advance."""

import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from step_card import STEP_US, StepCard, opener

import tilewright.operators as ops
from tilewright.kernels.errors import StoreError, UnsupportedError
from tilewright.kernels.gpu import H100
from tilewright.operators import settings
from tilewright.results.dashboard.sources import gather
from tilewright.results.home import Home
from tilewright.results.model_runs import ModelRun, SideFigures, StepMeasurement
from tilewright.tuner.bench.models import command as models_command
from tilewright.tuner.bench.models import race
from tilewright.tuner.bench.models.building import build_model
from tilewright.tuner.bench.models.cases import Case, Kind, read_cases, steps_of
from tilewright.tuner.bench.models.kernel_names import our_share
from tilewright.tuner.bench.models.side import Side, relative_error
from tilewright.tuner.bench.models.ways import Setup, Way
from tilewright.tuner.measure.errors import MeasurementError

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 6, "num_attention_heads": 2}
WORDS = SIZES | {"vocab_size": 96, "max_position_embeddings": 16, "pad_token_id": 1}
DECODER = WORDS | {"num_key_value_heads": 1, "head_dim": 16}
CONFIGS = {
    "llama": DECODER,
    "qwen3": DECODER | {"layer_types": ["full_attention"] * 6, "tie_word_embeddings": True},
    "gemma2": DECODER | {"sliding_window": 4},
    "gpt2": {"n_embd": 32, "n_layer": 6, "n_head": 2, "vocab_size": 96, "n_positions": 16},
    "bert": WORDS | {"architectures": ["BertModel"]},
    "roberta": WORDS | {"architectures": ["RobertaForMaskedLM"]},
    "vit": SIZES | {"architectures": ["ViTForImageClassification"], "image_size": 8, "patch_size": 4},
    "t5": {"d_model": 32, "d_ff": 48, "d_kv": 16, "num_heads": 2, "vocab_size": 96, "n_positions": 16}
    | {"is_encoder_decoder": True, "decoder_start_token_id": 0},
}
CONFIGS = {name: config | {"model_type": name} for name, config in CONFIGS.items()}
SMALL = [
    *(replace(it, batch=2, layers=2) for name in CONFIGS for it in steps_of(name, CONFIGS[name]) if it.batch > 1),
    Case("loss", {"vocab_size": 96, "hidden_size": 32}, Kind.LOSS, 1, 24),
]


@pytest.fixture
def side_of(monkeypatch):
    return lambda case, *setup: Side(StepCard(monkeypatch.setattr), case, Setup(*setup))


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "mine" / "config.json").parent.mkdir()
    path.write_text(json.dumps(CONFIGS["llama"]))
    return path


def test_the_suite_has_each_step_of_its_models_and_the_loss():
    cases = read_cases("models", [])
    assert [(case.group, case.batch * case.length) for case in cases if case.kind is not Kind.DECODE] == [
        *[("prefill", 4096)] * 3,
        *[("training", 4096)] * 3,
        ("loss", 8192),
    ]
    assert [(case.model, case.batch) for case in read_cases("models", [], groups=["decode"])] == [
        (model, batch) for model in ("llama3-8b", "qwen3-1.7b") for batch in (1, 32)
    ]


@pytest.mark.parametrize(("model", "published"), [(0, 8_030_261_248), (1, 1_720_574_976), (2, 335_141_888)])
def test_the_suite_s_models_have_their_published_sizes(model, published):
    case = read_cases("models", [], layers=1000, groups=["prefill"])[model]
    assert build_model(case, torch.device("meta")).num_parameters() == published


@pytest.mark.parametrize("case", SMALL, ids=lambda case: f"{case.model}-{case.kind}")
def test_a_step_of_any_architecture_is_close_to_fp32_after_its_weights_came_back(side_of, case):
    side = side_of(case)
    side.compile()
    first = side.check()
    assert 1e-3 < first < 0.05
    side.load()
    assert [side.turn_us() for _ in range(3)] == [STEP_US["tilewright"] * (case.kind is not Kind.LOSS)] * 3
    assert side.check() == first


def test_a_wrong_result_shows_in_the_error(side_of, monkeypatch):
    side = side_of(SMALL[1])
    monkeypatch.setattr(side._step.model.model.norm, "forward", lambda x: x if x.dtype is torch.float32 else 2 * x)
    assert side.check() == pytest.approx(1, abs=0.05)


def test_a_missing_gradient_counts_as_zeros():
    three, four = torch.tensor([3.0]), torch.tensor([4.0])
    assert relative_error([three, None, 0 * four, None], [three, four, None, None]) == pytest.approx(0.8)


def test_a_model_keeps_its_first_layers_and_a_waiting_side_holds_no_weights(side_of):
    side = side_of(next(case for case in SMALL if case.model == "qwen3"))
    model = side._step.model
    assert len(model.model.layers) == len(model.config.layer_types) == 2
    assert model.config._attn_implementation == "sdpa"
    assert model.model.norm.weight.std() > 0.05
    side.compile()
    assert {each.untyped_storage().nbytes() for each in model.parameters()} == {0}


def test_an_encoder_has_no_decode_step(side_of):
    with pytest.raises(UnsupportedError, match="BertModel is no decoder"):
        side_of(Case("bert", CONFIGS["bert"], Kind.DECODE, 1, 16))


def test_kernels_that_overlap_add_up_to_the_step(side_of):
    side = side_of(SMALL[1])
    side.load()
    assert side.profile() == [("nvjet", 10), ("triton_per_fused_gemm", 2), ("tilewright_gemm", 30)]


def test_our_share_is_of_the_products_alone():
    others = ["triton_poi_fused_tilewright_gemm_3", "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma", "Memset"]
    torchs = ["nvjet_tst_64x8_64x16_4x1_v_bz_TNT", "void cublasLt::splitKreduce_kernel<32>", "void gemv2T_kernel_val"]
    assert our_share([(name, 1.0) for name in (*others, *torchs, "tilewright_sum_slices")]) == 0.25
    assert our_share([(name, 1.0) for name in others]) is None


@pytest.mark.parametrize("way", [Way.ENABLE, Way.PATCH])
def test_an_eager_side_switches_its_way_on_and_compiles_nothing(side_of, way, monkeypatch):
    switched = []
    monkeypatch.setattr(ops, way, lambda *model: switched.append(len(model)))
    monkeypatch.setattr("tilewright.operators.native.build.load", lambda home: None)
    side = side_of(SMALL[0], way, True)
    assert side.check() < 0.05
    side.load()
    assert (side.turn_us(), switched) == (0, [way is Way.PATCH])


def test_a_config_is_run_in_processes_saved_and_printed(command, config, monkeypatch):
    monkeypatch.setattr(models_command, "prepared_races", partial(race.prepared_races, opener=opener))
    printed = command("bench", "models", config.parent, "--group", "prefill", "--layers", "1", "--profile")
    (run,) = ModelRun.read_all(settings.home().model_runs)
    (row,) = run.measurements
    assert (run.label, row.name) == ("mine", "mine, prefill 256x16, 1 layer")
    assert (row.baseline.time_us, row.ours.time_us) == (STEP_US["inductor"], STEP_US["tilewright"])
    assert row.ours.error == row.baseline.error > 0
    assert run.versions["transformers"]
    assert row.our_share == 0.75
    assert ["Inductor", "1", "30.00", "71.43", "tilewright_gemm"] in map(str.split, printed.out.splitlines())
    assert "1.250x the baseline's speed" in printed.err
    assert not settings.home().runs.exists()


class ScriptedProcess:
    """It answers as a side does, and fails where its model's name says."""

    started, failures = [], {}

    def __init__(self, environment, opener):
        self.environment, self.is_alive = environment, True
        self.started.append(self)

    def send(self, request, setup=None):
        if setup:
            self.case, self.backend, request = request, "tilewright" if setup.way else "inductor", "describe"
        self.request = request

    def receive(self, timeout_s):
        if failures := self.failures.get((self.case.step, self.backend, self.request)):
            raise MeasurementError(failures.pop())
        time_us = STEP_US[self.backend] * (2 if self.backend == "tilewright" and self.case.batch == 32 else 1)
        error = math.nan if self.backend == "tilewright" and self.case.batch == 1 else 0.01
        answers = {"describe": (H100, {}), "compile": (9.0, 64), "check": error, "turn_us": time_us, "profile": []}
        return answers.get(self.request)

    def kill(self):
        self.is_alive = False


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(race, "_SideProcess", ScriptedProcess)
    monkeypatch.setattr(ScriptedProcess, "started", [])
    monkeypatch.setattr(ScriptedProcess, "failures", {})
    return ScriptedProcess


def test_means_by_group_and_all_that_went_badly_are_printed(command, config, scripted):
    scripted.failures["training 256x16, 4 layers", "tilewright", "turn_us"] = ["It trapped."]
    scripted.failures["prefill 256x16, 4 layers", "inductor", "compile"] = ["OutOfMemoryError: CUDA out of memory."]
    printed = command("bench", "models", config)
    groups = {words[0]: words[1:] for words in map(str.split, printed.out.partition("Geometric")[2].splitlines())}
    assert groups["decode"][:6] == ["mine", "2", "0", "0.8839", "0.6250", "1"]
    assert groups["prefill"][:3] == ["1", "0", "1.250"]  # it was tried again by itself
    assert "Failed: mine, training 256x16, 4 layers. Under our back end: It trapped." in printed.err
    assert "Loss: mine, decode 32x16, 4 layers runs at 0.625 of" in printed.err
    assert "Less accurate: mine, decode 1x16, 4 layers has an error of nan" in printed.err
    assert not any(process.is_alive for process in scripted.started)


@pytest.mark.parametrize("tuned", [False, True])
def test_each_side_has_empty_caches_of_its_own_that_are_then_removed(command, config, scripted, tuned):
    command("bench", "models", config, *["--tuned"] * tuned)
    names = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TILEWRIGHT_HOME"]
    folders = {it.environment[name] for it in scripted.started for name in names if name in it.environment}
    assert len(folders) == 8 * (2 if tuned else 3)
    assert not any(Path(folder).parent.exists() for folder in folders)


def test_a_step_that_got_slower_is_a_regression(command, config, scripted, tmp_path, monkeypatch):
    words = "bench", "models", config, "--group", "prefill"
    command(*words, "--output", old := tmp_path / "old.json")
    assert "None of the 1 steps" in command(*words, "--compare", old).err
    monkeypatch.setitem(STEP_US, "tilewright", 440.0)
    assert "Regression: mine, prefill 256x16, 4 layers: slower" in command(*words, "--compare", old, status=1).err
    monkeypatch.setitem(STEP_US, "inductor", 550.0)
    command(*words, "--compare", old)
    assert "share a step" in command(*words, "--layers", "2", "--compare", old, status=2).err
    assert "the same sides" in command(*words, "--way", "patch", "--compare", old, status=2).err


def test_a_run_names_its_sides_and_its_method(command, scripted):
    command("bench", "models", "--way", "enable", "--eager")
    (run,) = ModelRun.read_all(settings.home().model_runs)
    assert (run.label, run.ours, run.baseline) == ("models enable eager", "ops.enable", "eager torch")
    assert "as Python launches it" in run.method
    assert {row.group.split()[0] for row in run.measurements} == {"decode", "prefill", "training"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_editors_save_it(config, encoding):
    clean = read_cases("models", [str(config)])
    config.write_text(config.read_text() + "\r\n", encoding=encoding)
    assert read_cases("models", [str(config)]) == clean


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["models", "absent.json"], "absent.json: Expected a config.json or its folder"),
        (["models", "list.json"], "no model_type"),
        (["models", "torn.json"], "damaged"),
        (["models", "--group", "decoding"], "Expected groups among decode, decode llama3-8b"),
        (["models", "--sustained"], "no --sustained for whole models"),
        (["models", "--tokens", "16"], "no --tokens for whole models"),
        (["models", "--layers", "0"], "--layers"),
        (["models", "--profile", "--format", "csv"], "no --profile"),
        (["models", "--eager"], "--way enable or --way patch"),
        (["models", "--group", "loss", "--way", "patch"], "no model"),
        (["8x8x8", "--layers", "2"], "--layers only for whole models"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(command, scripted, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    Path("list.json").write_text("[]")
    Path("torn.json").write_text('{"model_type": "lla')
    assert message in command("bench", *words, status=2).err
    assert not scripted.started


def test_a_model_that_cannot_be_built_is_an_error(command, config, scripted):
    scripted.failures["prefill 256x16, 4 layers", "inductor", "describe"] = ["Expected a model_type that it has."]
    assert "Expected a model_type" in command("bench", "models", config, "--group", "prefill", status=2).err


def test_a_run_is_read_back_whole_and_the_dashboard_finds_it(tmp_path):
    figures = SideFigures(10.0, 0.01, 9.0, math.inf, 64)
    rows = StepMeasurement("a", "b", "c", figures, figures), StepMeasurement("a", "d", "c", failure="It hung.")
    run, home, nothing = ModelRun("mine", H100, rows, "somehow"), Home.at(tmp_path), Home.at(tmp_path / "none")
    path = run.save(home.model_runs)
    for sources in (gather([path], [], nothing), gather([tmp_path], [], nothing), gather([], [home], nothing)):
        assert (sources.model_runs, sources.opens_on_models, sources.shipped_models) == ([run], True, False)
    assert (gather([], [], home).model_runs, gather([], [], home).shipped_models) == ([run], True)
    path.write_text(path.read_text().replace('"time_us": 10.0', '"time_us": "10"'))
    with pytest.raises(StoreError, match="Expected a model run"):
        ModelRun.read(path)
