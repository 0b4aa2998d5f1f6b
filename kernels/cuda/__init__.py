"""Device code that every family shares, and the joining of `.cuh` files into one header-free source."""

from functools import cache
from pathlib import Path

from tilewright.kernels.dtypes import DType
from tilewright.layouts import Layout, coalesce


@cache
def read_sources(beside: str, *names: str) -> str:
    """The named `.cuh` files from the folder of the module `beside`, joined."""
    return "\n".join(Path(beside).with_name(f"{name}.cuh").read_text(encoding="utf-8") for name in names)


def prelude() -> str:
    return read_sources(__file__, "base", "numeric", "matrix", "groups")


def constants(**values: int | bool | DType) -> str:
    """Declarations of compile-time values: a DType becomes a type alias."""

    def declare(name: str, value: int | bool | DType) -> str:
        if isinstance(value, DType):
            return f"using {name} = {value};"
        return f"static constexpr {type(value).__name__} {name} = {str(value).lower()};"

    return "".join(f"{declare(name, value)}\n" for name, value in values.items())


def index_function(name: str, **arguments: Layout) -> str:
    """A device function that adds up each layout at the argument of its name. Arguments stay below the size."""
    terms = []
    for argument, layout in arguments.items():
        weight, leaves = 1, coalesce(layout).leaves
        for position, (extent, stride) in enumerate(leaves, 1):
            if stride:
                digit = argument + f" / {weight}" * (weight > 1) + f" % {extent}" * (position < len(leaves))
                terms.append(digit + f" * {stride}" * (stride > 1))
            weight *= extent
    parameters = ", ".join(f"u32 {argument}" for argument in arguments)
    return f"static constexpr DEVICE int {name}({parameters}) {{ return {' + '.join(terms) or 0}; }}\n"
