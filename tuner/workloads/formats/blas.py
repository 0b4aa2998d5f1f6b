"""Logs of BLAS calls: PyTorch's TunableOp files and cuBLASLt's own log.

BLAS is column-major, so it computes our product transposed: its first operand is our B, its m is our N and its n our M.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.problem import SCALE_BLOCK
from tilewright.tuner.workloads.calls import Call, Tensor, scales
from tilewright.tuner.workloads.formats.error_context import error_context
from tilewright.tuner.workloads.spelling import is_tf32
from tilewright.tuner.workloads.workload import Workload

TUNABLEOP_MARK = re.compile(r"TunableOp_\w|^\W*Validator\W+PT_VERSION", re.MULTILINE | re.IGNORECASE)
CUBLASLT_MARK = re.compile(r"\]\[cublasLt\]\[")

_TUNABLEOP = re.compile(
    r"(?P<op>[a-z]+)TunableOp_(?P<types>[\w:<>]+)_[nt]{2}\W+(?P<x>[nt])(?P<y>[nt])"
    r"_(?P<n>\d{1,20})_(?P<m>\d{1,20})_(?P<k>\d{1,20})(?:_B_(?P<batch>\d{1,20}))?"
    r"(?:_ld_(?P<ld_b>\d{1,20})_(?P<ld_a>\d{1,20})_(?P<ld_out>\d{1,20}))?"
    r"(?:_rw_(?P<rowwise>[01])_bias_(?P<bias>\w+))?(?!\w)",
    re.IGNORECASE,
)
_TUNABLEOP_LINE = re.compile(r"TunableOp_|[nt]{2}_\d+_\d", re.IGNORECASE)
_TUNABLEOP_TYPE = re.compile(r"(?:Float8_)?[^_]+", re.IGNORECASE)
_MATMUL_TAG = re.compile(r"\[Trace\]\[cublasLt(?:[A-Z]{3})?Matmul\]")
_DESCRIPTOR = re.compile(r"\b(Adesc|Bdesc|Ddesc|computeDesc)=\[([^\]]*)\]")
_BETA = re.compile(r"\bbeta=(\S+)")
_SOME_BETA = "0.5"  # every beta but 0 and 1 gives the same problem
_ACTIVATIONS = {"RELU": "relu", "GELU": "gelu_tanh"}


def read_tunableop(lines: Iterable[str]) -> Workload:
    workload = Workload()
    for number, line in enumerate(lines, 1):
        if _TUNABLEOP_LINE.search(line):
            with error_context(f"line {number}"):
                workload.add_call(_as_torch_had_it(_tunableop_call(line)))
    return workload


def read_cublaslt(lines: Iterable[str]) -> Workload:
    """Other lines are heuristic queries, or the program's own output."""
    workload = Workload()
    for number, line in enumerate(lines, 1):
        if _MATMUL_TAG.search(line):
            with error_context(f"line {number}"):
                beta = found[1] if (found := _BETA.search(line)) else "0"
                if beta == "?":
                    beta = _SOME_BETA
                    workload.note("The log does not show a beta that is on the GPU, so those calls are taken to add C.")
                call = _cublaslt_call(tuple(_DESCRIPTOR.findall(line)), beta)
                workload.add_call(_as_torch_had_it(call))
    if not workload and not workload.notes:
        raise ArgumentError("Expected cublasLtMatmul calls, but the log has none. Record with CUBLASLT_LOG_LEVEL=2.")
    return workload


def _as_torch_had_it(call: Call) -> Call:
    """torch's bmm does not transpose a column times a number, which rotary embeddings compute at each decode step.

    It shows in the vector's layout: a row, with K of 1, would have come N-major.
    """
    *batch, _, length = call.b.shape
    is_column = call.a.shape[-2:] == (1, 1) and call.b.strides is not None and call.b.strides[-2:] == (1, 1)
    if is_column and not (call.c or call.bias or call.scale_a):
        return replace(call, a=Tensor.dense(call.b.dtype, *batch, length, 1), b=call.a, out=None)
    return call


def _tunableop_call(line: str) -> Call:
    found = _TUNABLEOP.search(line[:1000])
    if not found:
        raise ArgumentError(
            f"Expected a call such as GemmTunableOp_Half_TN,tn_64_16_96, but got {line.strip()[:120]!r}."
        )
    m, n, k, batch = (int(found[name] or 1) for name in ("m", "n", "k", "batch"))
    types = _TUNABLEOP_TYPE.findall(found["types"])
    b_type, a_type, out_type = types if len(types) == 3 else [found["types"]] * 3
    a = Tensor.matrix(a_type, m, k, found["y"] in "nN", batch, int(found["ld_a"] or 0))
    b = Tensor.matrix(b_type, k, n, found["x"] in "nN", batch, int(found["ld_b"] or 0))
    bias_type = out_type if "bias" in found["op"].lower() else found["bias"]
    return Call(
        a,
        b,
        bias=Tensor.dense(bias_type, n) if bias_type and bias_type.lower() != "none" else None,
        out=Tensor.matrix(out_type, m, n, True, batch, int(found["ld_out"] or 0)),
        tf32=is_tf32(found["types"]),
        **scales("row" if found["rowwise"] == "1" else "tensor", m, n, k) if len(types) == 3 else {},
    )


@lru_cache(maxsize=4096)
def _cublaslt_call(descriptors: tuple[tuple[str, str], ...], beta: str) -> Call:
    fields = {name: dict(re.findall(r"(\w+)=(\S+)", body)) for name, body in descriptors}
    try:
        compute = fields["computeDesc"]
        a = _cublaslt_view(fields["Bdesc"], compute.get("transb", "OP_N") != "OP_N")
        b = _cublaslt_view(fields["Adesc"], compute.get("transa", "OP_N") != "OP_N")
        out, beta_value = _cublaslt_view(fields["Ddesc"], False), float(beta)
    except (KeyError, ValueError) as error:
        raise ArgumentError(f"Expected a whole cublasLtMatmul call, but {error} is missing or damaged.") from None
    (m, k), n = a.shape[-2:], b.shape[-1]
    steps = compute.get("epilogue", "").split("_")
    mode = compute.get("aScaleMode", "") + compute.get("bScaleMode", "")
    scaling = "block" if str(SCALE_BLOCK) in mode else "row" if "OUTER" in mode else "tensor"
    return Call(
        a,
        b,
        c=out if beta_value else None,
        beta=beta_value or 1.0,
        bias=Tensor.dense(compute.get("biasDataType", out.dtype), n) if "BIAS" in steps else None,
        activation=next((_ACTIVATIONS[step] for step in steps if step in _ACTIVATIONS), None),
        fast_accum=compute.get("fastAccumulationMode", "0") != "0",
        out=out,
        tf32="TF32" in compute.get("computeType", ""),
        **scales(scaling, m, n, k) if a.dtype.startswith("R_8F") else {},
    )


def _cublaslt_view(descriptor: dict[str, str], transposed: bool) -> Tensor:
    """The transpose of what cuBLAS multiplies, which is what we multiply."""
    rows, cols = int(descriptor["cols"]), int(descriptor["rows"])
    row_major = descriptor.get("order") != "ORDER_ROW"
    if transposed:
        rows, cols, row_major = cols, rows, not row_major
    batch, pitch = int(descriptor.get("batchCount", 1)), int(descriptor["ld"])
    batch_stride = int(descriptor.get("stridedBatchOffset", 0))
    return Tensor.matrix(descriptor["type"], rows, cols, row_major, batch, pitch, batch_stride)
