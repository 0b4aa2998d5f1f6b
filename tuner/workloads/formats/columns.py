"""The columns of other tools' tables, as ours: the CUTLASS profiler's, aiter's, tritonbench's and TraceLens's."""

import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ArgumentError, UnsupportedError
from tilewright.tuner.workloads.rows import COLUMNS, parse_flag, parse_time_us
from tilewright.tuner.workloads.spelling import find_dtype, parse_whole

Cells = dict[str, str]  # by the column's name; none is empty
Note = Callable[[str], None]

_CUTLASS = ("operand_a", "operand_b", "operand_c", "operand_d", "runtime_ms", "beta")
_FOREIGN = ("bias", "q_dtype_a", "q_dtype_w", "scale_ab", "dtype_a_b", "stride_a", "stride_b", "transpose")
# Headings are compared by their letters and digits alone.
_NAMES = {name.replace("_", ""): name for name in (*COLUMNS, *_FOREIGN)} | {
    **dict.fromkeys(("b", "batchsize", "batchcount"), "batch"),
    **dict.fromkeys(("calls", "namecount"), "count"),
    "datatype": "dtype",
    "kerneltimeµsmean": "time_us",
}
_CUTLASS_NAMES = _NAMES | dict(zip(("a", "b", "c", "d", "runtime", "beta"), _CUTLASS, strict=True))
_SHAPE_TUPLE = re.compile(r"\(([bmnk](?:, ?[bmnk]){2,3})\)", re.IGNORECASE)  # tritonbench's `(M, N, K)`
_PLACEHOLDERS = {"n/a", "#n/a", "na", "<na>", "none", "null", "-", "--", "\u2013", "\u2014"}
_LAYOUTS = {"row": "row", "t": "row", "column": "column", "n": "column"}


@lru_cache(maxsize=256)
def column_names(headings: tuple[str, ...]) -> tuple[str, ...]:
    """`A Major`, `aMajor` and `a-major` are all `a_major`, and `param: M` is `m`. An unknown heading has no name."""
    letters = [re.sub(r"^\s*param:|[\W_]", "", heading.lower()) for heading in headings]
    known = _CUTLASS_NAMES if {"a", "b"} <= {*letters} else _NAMES  # beside A, B is an operand and not the batch
    return tuple(
        f"({each})" if _SHAPE_TUPLE.fullmatch(heading.strip()) else known.get(each, "")
        for heading, each in zip(headings, letters, strict=True)
    )


def has_shape(headings: tuple[str, ...]) -> bool:
    names = column_names(headings)
    return {"m", "n", "k"} <= {*names} or any(name.startswith("(") for name in names)


def is_report(headings: tuple[str, ...]) -> bool:
    """Whether CUTLASS or TraceLens wrote the table, whose dozens of other columns are measurements."""
    return not {"operand_a", "dtype_a_b"}.isdisjoint(column_names(headings))


def cells_of(record: dict[str, Any]) -> Cells:
    """The known columns that have a value."""
    cells: Cells = {}
    for name, value in zip(column_names(tuple(record)), record.values(), strict=True):
        text = _text(value) if name else ""
        if name.startswith("("):
            cells.update(zip(column_names(tuple(name[1:-1])), _items(text), strict=False))
        elif text and not _is_placeholder(name, text.lower()):
            cells[name] = text
    return cells


def translated(cells: Cells, note: Note) -> Cells:
    """With what the other tools' columns say in ours. It raises UnsupportedError for dtypes that no kernel takes."""
    if cells.keys() <= COLUMNS and "fnuz" not in cells.get("dtype", ""):
        return cells
    row = _cutlass(cells, note) | _tracelens(cells) | cells
    scaling = "tensor_scales" if parse_flag(row.get("scale_ab", "false"), "scaleAB") else ""
    if "q_dtype_w" in row:  # aiter quantises both operands, with a scale for each token and each channel
        out = find_dtype(row.get("dtype", ""))
        row |= {"dtype": row.get("q_dtype_a", row["q_dtype_w"]), "b_dtype": row["q_dtype_w"]}
        if _bits(row["b_dtype"]) == 8:
            scaling = "row_scales"
            row.setdefault("out_dtype", out if out and out.bits > 8 else DType.BF16)
    for name in row.keys() & {"dtype", "b_dtype", "out_dtype"}:
        row[name] = _supported_dtype(row[name], note)
    a, b = (find_dtype(row.get(name, "")) for name in ("dtype", "b_dtype"))
    if "b_dtype" not in cells and a and b and a is not b and not (a.is_fp8 and b.is_fp8):
        raise UnsupportedError(f"No kernel multiplies {a} by {b}.")
    if parts := [part for part in (scaling, "bias" if _has_bias(row) else "") if part]:
        epilogue = row.get("epilogue", "")
        row["epilogue"] = "_".join([*(part for part in parts if part not in epilogue), *filter(None, [epilogue])])
    return row


def _cutlass(cells: Cells, note: Note) -> Cells:
    if "operand_a" not in cells:
        return {}
    (dtype, a_layout), (b_dtype, b_layout) = (_operand(cells.get(name, "")) for name in ("operand_a", "operand_b"))
    row = {"dtype": dtype, "b_dtype": b_dtype}
    row |= {"a_major": "k" if a_layout == "row" else "m", "b_major": "n" if b_layout == "row" else "k"}
    if out := cells.get("operand_d") or cells.get("operand_c"):
        row["out_dtype"], layout = _operand(out)
        if layout == "column":
            note("Column-major outputs were read as row-major, as torch's are.")
    if cells.get("beta", "0") != "0":
        note("The column 'beta' was not read.")
    with suppress(ArgumentError):  # a kernel that did not run has no time
        row["time_us"] = f"{parse_time_us(cells.get('runtime_ms', '')) * 1000:.6g}"
    return row


def _operand(text: str) -> tuple[str, str]:
    dtype, _, layout = text.lower().partition(":")
    if layout not in _LAYOUTS:
        error = UnsupportedError if "interleaved" in layout or layout[1:2] == "k" else ArgumentError
        raise error(f"Expected an operand such as bf16:row or bf16:column, but got {text[:40]!r}.")
    return dtype, _LAYOUTS[layout]


def _tracelens(cells: Cells) -> Cells:
    row = dict(zip(("dtype", "b_dtype"), _items(cells.get("dtype_a_b", "")), strict=False))
    if len(transposed := _items(cells.get("transpose", ""))) == 2:  # as BLAS has it, with our B first
        b, a = (parse_flag(each, "transpose") for each in transposed)
        row |= {"a_major": "m" if a else "k", "b_major": "k" if b else "n"}
    for operand, (rows, cols) in {"a": ("m", "k"), "b": ("k", "n")}.items():
        strides = _items(cells.get(f"stride_{operand}", ""))[-2:]
        if len(strides) == 2 and strides.count("1") == 1:
            row[f"{operand}_major"] = cols if strides[1] == "1" else rows
    return row


def _has_bias(row: Cells) -> bool:
    """aiter writes true or false, and tritonbench the bias's length."""
    text = row.get("bias", "false")
    return parse_whole(text, "bias") > 0 if text[0].isdigit() else parse_flag(text, "bias")


def _supported_dtype(text: str, note: Note) -> str:
    if text.endswith("fnuz"):
        note("AMD's FP8 types (fnuz) were read as NVIDIA's.")
        text = text.removesuffix("fnuz")
    if not find_dtype(text):
        raise UnsupportedError(f"No kernel takes the dtype {text[:40]}.")
    return text


def _bits(text: str) -> int:
    dtype = find_dtype(text.removesuffix("fnuz"))
    return dtype.bits if dtype else 0


def _items(text: str) -> list[str]:
    """Of a tuple as Python prints it."""
    return [item for item in re.split(r"""[\s,'"()\[\]]+""", text) if item]


def _is_placeholder(name: str, text: str) -> bool:
    return name not in ("group", "m", "n", "k") and (text in _PLACEHOLDERS or (name, text) == ("time_us", "nan"))


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    return "" if value is None else json.dumps(value)
