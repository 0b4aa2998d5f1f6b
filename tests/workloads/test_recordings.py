"""What other tools write: profiler traces, cuBLASLt logs and TunableOp files."""

import csv
import gzip
import io
import json
import tracemalloc
from collections import Counter

import pytest

from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.problem import Grouping, Precision, Problem
from tilewright.tuner.workloads import read_workloads
from tilewright.tuner.workloads.formats import trace
from tilewright.tuner.workloads.fusions import fusion_name, with_fusion


def shape(batch, m, n, k, dtype, a_major, b_major):
    """An extent of 1 leaves a major open."""
    return batch, m, n, k, dtype, None if 1 in (m, k) else a_major, None if 1 in (n, k) else b_major


def calls(workload):
    counts = Counter()
    for entry in workload:
        p = entry.problem
        counts[shape(p.batch, p.m, p.n, p.k, p.dtype.torch_name, p.a_major, p.b_major)] += entry.count
    return counts


@pytest.fixture
def expected(data):
    with (data / "llama/expected.csv").open() as file:
        _, *rows = csv.reader(file)
    return {shape(*map(int, row[1:5]), *row[5:8]): int(row[8]) for row in rows}


@pytest.mark.parametrize("name", ["trace.json.gz", "cublaslt.log"])
def test_a_trace_and_a_log_hold_every_call_of_the_run(data, read, expected, name):
    assert sum(expected.values()) == 42
    assert calls(read((data / "llama" / name).read_bytes())) == expected


def test_tunableop_holds_every_problem_of_the_run(data, read, expected):
    assert calls(read((data / "llama/tunableop_untuned0.csv").read_bytes())) == dict.fromkeys(expected, 1)


def test_recordings_of_one_run_merge(data):
    names = ("trace.json.gz", "cublaslt.log", "tunableop_untuned0.csv")
    workload = read_workloads([data / "llama" / name for name in names])
    counts = {entry.problem: entry.count for entry in workload}
    assert counts[Problem.of(144, 1024, 1024)] == 5
    assert counts[Problem.of(1, 32000, 1024)] == 3
    assert workload.name == " ".join(names)


def test_a_trace_orders_problems_by_their_time_on_the_gpu(data):
    costliest = read_workloads(data / "llama/trace.json.gz").by_cost(lambda problem: 1e9)[0]
    assert (costliest.problem, costliest.time_us) == (Problem.of(144, 1024, 32000, b_major="n"), pytest.approx(39.36))


def test_tunableop_gives_bias_batches_and_scales(data):
    linear, biased, backward, weight, sliced, batched, scaled, decode = read_workloads(
        data / "tunableop_more.csv"
    ).problems
    assert linear == Problem.of(392, 1920, 640)
    assert biased == with_fusion(Problem.of(129, 3072, 4096), "bias")
    assert backward == Problem.of(16, 64, 96, b_major="n")
    assert weight == Problem.of(96, 64, 16, a_major="m", b_major="n")
    assert sliced == Problem.of(16, 96, 64, b_major="n")
    assert batched == Problem.of(16, 24, 32, "fp16", batch=4)
    assert (scaled.m, scaled.n, scaled.k, scaled.dtype, scaled.out_dtype) == (98, 3072, 14336, "e4m3", "bf16")
    assert sorted(map(str, scaled.epilogue.inputs)) == ["column:fp32", "row:bf16", "row:fp32"]
    assert decode == Problem.of(1, 4096, 4096)


def test_tunableop_results_and_the_older_form(read):
    workload = read(
        "Validator,PT_VERSION,2.5.0\r\n"
        "GemmTunableOp_tf32_NT,nt_25088_4096_64,Gemm_Default,0.13\r\n"
        "GemmTunableOp_Half_NN,nn_64_16_96_ld_64_98_64,Default,0.01\r\n"
        "GemmTunableOp_c10::complex<float>_NN,nn_8_8_8,Default,0.01\r\n"
    )
    assert workload.problems == [
        Problem.of(4096, 25088, 64, "fp32", "m", "n", precision=Precision.TF32),
        Problem.of(16, 64, 96, "fp16", b_major="n", a_aligned=False),
    ]
    assert "complex" in workload.notes[0]


def test_a_log_skips_queries_and_reads_epilogues(read):
    call = (
        " Adesc=[type=R_16F rows=64 cols=96 ld=64] Bdesc=[type=R_16F rows=64 cols=16 ld=64]"
        " Ddesc=[type=R_16F rows=96 cols=16 ld=96]"
        " computeDesc=[computeType=COMPUTE_32F transa=OP_T epilogue=EPILOGUE_RELU_BIAS] beta=0\n"
    )
    tags = ("[Api][cublasLtMatmul]", "[Trace][cublasLtMatmulAlgoGetHeuristic]", "[Trace][cublasLtMatmul]")
    (entry,) = read("step 1\n" + "".join(f"[12:00][cublasLt][7]{tag}{call}" for tag in tags))
    assert (entry.problem, entry.count) == (with_fusion(Problem.of(16, 96, 64, "fp16"), "bias_relu"), 1)


def test_a_beta_on_the_gpu_is_any_beta(read):
    call = (
        "[12:00][cublasLt][7][Trace][cublasLtMatmul] Adesc=[type=R_16F rows=96 cols=64 ld=96]"
        " Bdesc=[type=R_16F rows=64 cols=16 ld=64] Ddesc=[type=R_16F rows=96 cols=16 ld=96]"
        " computeDesc=[computeType=COMPUTE_32F] beta={} outOfPlace=0\r\n"
    )
    workload = read((call.format("?") * 2 + call.format("0.25")).encode("utf-16"))
    assert [(e.problem.m, e.problem.n, e.problem.k, e.count) for e in workload] == [(16, 96, 64, 3)]
    assert "beta" in workload.notes[0]


def test_a_trace_counts_only_the_outermost_products(data):
    found = [
        (p.batch, p.m, p.n, p.k, p.dtype, p.grouping, fusion_name(p), entry.count)
        for entry in read_workloads(data / "cpu_trace.json.gz")
        for p in [entry.problem]
    ]
    assert found == [
        (1, 16, 96, 64, "bf16", Grouping.NONE, "bias", 1),
        (1, 16, 64, 96, "bf16", Grouping.NONE, None, 1),
        (1, 96, 64, 16, "bf16", Grouping.NONE, None, 1),
        (1, 16, 96, 64, "bf16", Grouping.NONE, None, 3),
        (1, 16, 96, 64, "bf16", Grouping.NONE, None, 1),  # alpha and beta, which have no name
        (4, 16, 24, 32, "bf16", Grouping.NONE, None, 2),
        (1, 1, 96, 64, "bf16", Grouping.NONE, None, 1),
        (1, 16, 96, 64, "e4m3", Grouping.NONE, "tensor_scales", 1),
        (4, 16, 96, 64, "bf16", Grouping.M, None, 1),
    ]


def event(name="aten::mm", ts=0, **args):
    return {"ph": "X", "cat": "cpu_op", "name": name, "pid": 1, "tid": 1, "ts": ts, "dur": 5, "args": args}


SHAPES = {"Input Dims": [[8, 16], [16, 32]], "Input type": ["float", "float"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"traceEvents": [event()]}), "record_shapes=True"),
        (json.dumps({"traceEvents": [event("aten::relu")]}), "matmuls in the trace, but it has none"),
        (json.dumps({"traceEvents": [event(**SHAPES)]})[:-9], "cut short"),
        (gzip.compress(json.dumps([event(**SHAPES)]).encode(), mtime=0)[:-12], "a readable file"),
        (json.dumps([event(**SHAPES), event(ts=None, **SHAPES)]), "event 2 is damaged"),
        (json.dumps([event(**SHAPES | {"Input Dims": [[8], []]})]), "given: "),
        ("[0][cublasLt][1][Api][cublasLtCreate]\n", "CUBLASLT_LOG_LEVEL=2"),
        ("\n[0][cublasLt][1][Trace][cublasLtMatmul] A=0X0 Adesc=[type=R_16", "line 2: Expected a whole cublasLt"),
        ("GemmTunableOp_Half_TN,tn_8_8_8\nGemmTunableOp_Half_TN,tn_8_8", "line 2: Expected a call such as"),
        ("GemmTunableOp_Half_TN,tn_8_8_8\nGemm Tunable Op,tn_8_8_8", "line 2: Expected a call such as"),
    ],
    ids=range(10),
)
def test_a_useless_recording_says_why(read, content, message):
    with pytest.raises(ArgumentError, match=message):
        read(content)


def without_strides(path):
    document = json.loads(gzip.decompress(path.read_bytes()))
    for each in document["traceEvents"]:
        each.get("args", {}).pop("Input Strides", None)
    return json.dumps(document)


def test_with_no_strides_a_linear_layer_tells_its_majors(read):
    addmm = {
        "Input Dims": [[2048], [8, 512], [512, 2048], [], []],
        "Input type": [*["c10::Half"] * 3, "Scalar", "Scalar"],
    }
    linear = event("aten::linear", **{"Input Dims": [[8, 512], [2048, 512], [2048]]}) | {"dur": 8}
    inside = [linear, event("aten::addmm", ts=1, **addmm)]
    workload = read(json.dumps(inside))
    assert (workload.problems, workload.notes) == ([with_fusion(Problem.of(8, 2048, 512, "fp16"), "bias")], [])

    elsewhere = [event("aten::addmm", ts=20, **addmm), event("aten::addmm", ts=1, **addmm) | {"tid": 2}]
    workload = read(json.dumps(inside + elsewhere))
    assert {entry.problem.b_major: entry.count for entry in workload} == {"k": 1, "n": 2}
    assert "no strides" in workload.notes[0]


def test_with_no_strides_a_training_step_still_has_its_layers_majors(data, read):
    def layers(workload):
        return {entry.problem: entry.count for entry in workload if entry.problem.batch == 1}

    path = data / "llama/trace.json.gz"
    assert layers(read(without_strides(path))) == layers(read_workloads(path))


@pytest.mark.parametrize(("recipes", "found"), [(("[4]", "[5]"), [True]), (("[3]", "[3]"), [])])
def test_a_scaled_product_is_read_by_its_recipes(read, recipes, found):
    kinds = ["c10::Float8_e4m3fn"] * 2 + ["TensorList", "ScalarList", "ScalarList"] * 2
    dims = [[16, 256], [256, 512], [[16, 2]], [], [], [[4, 4]], [], []]
    values = ["", "", "", recipes[0], "[]", "", recipes[1], "[]"]
    scaled = event("aten::_scaled_mm_v2", **{"Input Dims": dims, "Input type": kinds, "Concrete Inputs": values})
    workload = read(json.dumps([scaled, event(ts=1, **SHAPES), event(ts=9, **SHAPES)]))
    *problems, plain = workload
    assert ([entry.problem.block_scaled for entry in problems], plain.count) == (found, 1)
    assert any("left out" in note for note in workload.notes) != bool(found)


def test_a_trace_may_have_a_byte_order_mark_and_stray_bytes(read):
    text = json.dumps([event("kernel NAME"), event(**SHAPES)]).encode("utf-8-sig").replace(b"NAME", b"\xff")
    assert [problem.n for problem in read(text).problems] == [32]


def test_a_long_string_is_scanned_a_few_times_and_has_a_limit(monkeypatch):
    class Counted(io.StringIO):
        reads = 0

        def read(self, size):
            self.reads += 1
            return super().read(size)

    text = json.dumps([event("x" * (8 << 20)), event(**SHAPES)])
    assert len(trace.read_trace(file := Counted(text), is_bare_list=True)) == 1
    assert file.reads <= 10  # the parser scans the string so far after each
    monkeypatch.setattr(trace, "MAX_EVENT_BYTES", 1 << 20)
    with pytest.raises(ArgumentError, match="at most 1 MiB, but event 1"):
        trace.read_trace(io.StringIO(text), is_bare_list=True)


def test_a_trace_is_never_held_in_memory(tmp_path, read):
    read(json.dumps([event(**SHAPES)]))  # so that imports are not counted
    path, steps = tmp_path / "trace.json", 500
    frame = {"ph": "X", "cat": "python_function", "name": "f" * 50_000}
    path.write_text(
        json.dumps({"traceEvents": [e for ts in range(steps) for e in (event(ts=9 * ts, **SHAPES), frame)]})
    )
    tracemalloc.start()
    try:
        (entry,) = read_workloads(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert entry.count == steps
    assert peak_bytes < path.stat().st_size / 5
