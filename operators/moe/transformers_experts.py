"""`moe` as an experts implementation of transformers. It is registered when the program imports transformers."""

from types import ModuleType
from typing import Any

from torch import Tensor
from wrapt import when_imported

from tilewright.kernels.errors import UnsupportedError
from tilewright.operators.moe.api import moe
from tilewright.operators.moe.gate import ClampedSwiglu
from tilewright.operators.torch_internals import constant_when_compiled

NAME = "tilewright_moe"

_ACTIVATIONS = {  # by the name of a module's class, or of a function
    **dict.fromkeys(("SiLUActivation", "SiLU", "silu"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh"),
    "GELUActivation": "gelu",
    "ReLU": "relu",
}


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    activation = _activation(experts)
    gate_up, down = experts.gate_up_proj, experts.down_proj
    return moe(
        hidden_states,
        gate_up.mT if experts.is_transposed else gate_up,
        down.mT if experts.is_transposed else down,
        top_k_index,
        top_k_weights,
        activation=activation,
        gate_up_bias=experts.gate_up_proj_bias if experts.has_bias else None,
        down_bias=experts.down_proj_bias if experts.has_bias else None,
        interleaved=isinstance(activation, ClampedSwiglu),  # the default gate takes halves, whatever the layout says
    ).to(hidden_states.dtype)


def _activation(experts: Any) -> str | ClampedSwiglu:
    gate = None if "_apply_gate" in experts.__dict__ else _gate_name(type(experts))
    if not getattr(experts, "has_gate", True):
        unknown = "no gate"
    elif getattr(experts, "has_post_expert_norm", False):
        unknown = "a norm after each expert"
    elif gate == "GptOssExperts._apply_gate":
        return ClampedSwiglu(experts.alpha, experts.limit)
    elif gate != "_default_apply_gate":
        unknown = "a gate of its own"
    elif (name := getattr(experts.act_fn, "__name__", type(experts.act_fn).__name__)) in _ACTIVATIONS:
        return _ACTIVATIONS[name]
    else:
        unknown = f"the activation {name}"
    raise UnsupportedError(
        f"Expected experts that moe can compute, but {type(experts).__name__} has {unknown}. "
        f"Choose another experts_implementation than {NAME}."
    )


@constant_when_compiled  # torch.compile cannot read a function's qualified name
def _gate_name(experts_type: Any) -> str:
    return experts_type._apply_gate.__qualname__


@when_imported("transformers.integrations.moe")
def _register(integration: ModuleType) -> None:
    integration.ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
