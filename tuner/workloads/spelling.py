"""The ways in which people and tools spell dtypes and whole numbers."""

import re
from decimal import Decimal

from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ArgumentError

_OTHER_NAMES = {
    DType.BF16: "r_16bf",
    DType.FP16: "half f16 r_16f",
    DType.FP32: "float f32 single r_32f tf32",
    DType.FP64: "double f64 r_64f",
    DType.E4M3: "fp8 fp8_e4m3 float8_e4m3 r_8f_e4m3",
    DType.E5M2: "fp8_e5m2 r_8f_e5m2",
    DType.INT8: "i8 s8 signedchar r_8i",
    DType.INT32: "int i32 r_32i",
}
_DTYPES = {name: dtype for dtype, rest in _OTHER_NAMES.items() for name in (dtype, dtype.torch_name, *rest.split())}
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,.' \u2019\u00a0\u202f])\d{3}(\1\d{3})*")
_UNCLEAR = re.compile(r"[1-9]\d{0,2}[.,]000")
_DECIMAL = re.compile(r"\+?\d{1,20}([.,]\d{1,20})?([eE]\+?\d{1,2})?")


def find_dtype(text: str) -> DType | None:
    return _DTYPES.get("".join(text.lower().split()).removeprefix("torch.").removeprefix("c10::"))


def parse_dtype(text: str) -> DType:
    if dtype := find_dtype(text):
        return dtype
    raise ArgumentError(f"Expected a dtype ({', '.join(DType)}), but got {text!r}.")


def is_tf32(text: str) -> bool:
    """People name it as a dtype, though it is a way to multiply fp32."""
    return text.strip().lower() == "tf32"


def settle_thousands(texts: list[str]) -> list[str]:
    """Whole numbers of one table. Beside a `4,096`, which can only have thousands, `32,000` is not 32."""
    marks = {found[1] for text in texts if (found := _GROUPED_DIGITS.fullmatch(text)) and not _UNCLEAR.fullmatch(text)}
    return [text.replace(text[-4], "") if _UNCLEAR.fullmatch(text) and text[-4] in marks else text for text in texts]


def parse_whole(text: str, name: str) -> int:
    """A whole number, also as a spreadsheet shows one: `4096.0`, `4,096`, `4.096`, `4 096` or `4.096E+03`."""
    if _UNCLEAR.fullmatch(text):
        raise ArgumentError(f"Expected {name} without separators, as {text!r} may be {text[:-4]} or {text[:-4]}000.")
    if _GROUPED_DIGITS.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    if _DECIMAL.fullmatch(text) and (value := Decimal(text.replace(",", "."))) == int(value):
        return int(value)
    raise ArgumentError(f"Expected {name} to be a whole number, but got {text[:40]!r}.")
