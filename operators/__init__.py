"""Matrix multiplication for PyTorch, on generated and tuned kernels: `import tilewright.operators as ops`."""

from tilewright.kernels.config import Config
from tilewright.kernels.epilogue import math
from tilewright.kernels.epilogue.function import epilogue
from tilewright.kernels.epilogue.trace import Activation
from tilewright.kernels.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompileError,
    ConfigError,
    DeviceError,
    DriverError,
    EpilogueTypeError,
    EpilogueValueError,
    NotCompiledError,
    SetupError,
    ShapeError,
    StoreError,
    TilewrightError,
    UnsupportedError,
)
from tilewright.operators.api import gated_linear, gemm, grouped_gemm, linear, sibling_linear
from tilewright.operators.compiler.report import fusion_report
from tilewright.operators.counters import stats
from tilewright.operators.cross_entropy.api import linear_cross_entropy
from tilewright.operators.inspection import explain, get_operators
from tilewright.operators.moe import transformers_experts  # noqa: F401
from tilewright.operators.moe.api import moe
from tilewright.operators.moe.gate import ClampedSwiglu
from tilewright.operators.override import enable
from tilewright.operators.patching import patch
from tilewright.operators.quantized import overloads  # noqa: F401
from tilewright.operators.quantized.checkpoints.loading import from_pretrained
from tilewright.operators.quantized.convert import quantize
from tilewright.operators.quantized.weight import QuantizedWeight
from tilewright.operators.settings import GlobalOptions, options

__all__ = [
    "Activation",
    "ArgumentError",
    "ArgumentTypeError",
    "ClampedSwiglu",
    "CompileError",
    "Config",
    "ConfigError",
    "DeviceError",
    "DriverError",
    "EpilogueTypeError",
    "EpilogueValueError",
    "GlobalOptions",
    "NotCompiledError",
    "QuantizedWeight",
    "SetupError",
    "ShapeError",
    "StoreError",
    "TilewrightError",
    "UnsupportedError",
    "enable",
    "epilogue",
    "explain",
    "from_pretrained",
    "fusion_report",
    "gated_linear",
    "gemm",
    "get_operators",
    "grouped_gemm",
    "linear",
    "linear_cross_entropy",
    "math",
    "moe",
    "options",
    "patch",
    "quantize",
    "sibling_linear",
    "stats",
]
