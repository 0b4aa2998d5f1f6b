"""Device code that every family shares, and the joining of `.cuh` files into one header-free source."""

from functools import cache
from pathlib import Path

from tilewright.kernels.dtypes import DType


@cache
def read_sources(beside: str, *names: str) -> str:
    """The named `.cuh` files from the folder of the module `beside`, joined."""
    return "\n".join(Path(beside).with_name(f"{name}.cuh").read_text(encoding="utf-8") for name in names)


def prelude() -> str:
    return read_sources(__file__, "base", "numeric", "matrix")


def constants(**values: int | bool | DType) -> str:
    """Declarations of compile-time values: a DType becomes a type alias."""

    def declare(name: str, value: int | bool | DType) -> str:
        if isinstance(value, DType):
            return f"using {name} = {value};"
        return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"

    return "".join(f"{declare(name, value)}\n" for name, value in values.items())
