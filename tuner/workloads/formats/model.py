"""The linear layers of a model, from its Hugging Face `config.json`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ArgumentError
from tilewright.tuner.workloads.calls import Call, Tensor, add_call
from tilewright.tuner.workloads.settings import ReadSettings
from tilewright.tuner.workloads.spelling import parse_dtype
from tilewright.tuner.workloads.workload import Workload

_ADVICE = "Run the model under `tuner.record()` instead."


def is_model_config(document: Any) -> bool:
    return isinstance(document, dict) and bool({"model_type", "architectures", "hidden_size"} & document.keys())


def read_model(config: dict[str, Any], settings: ReadSettings) -> Workload:
    """One pass for each token count and tensor-parallel size, on one rank, grouped by the layer's name."""
    fields = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    kind = str(fields.get("model_type"))
    if kind not in _ARCHITECTURES:
        raise ArgumentError(f"Expected a model_type among {', '.join(_ARCHITECTURES)}, but got {kind}. {_ADVICE}")
    if not settings.tokens or min(settings.tokens) < 1 or min(settings.tp, default=0) < 1:
        raise ArgumentError(
            "Expected token counts and ranks of 1 or more for a model, such as --tokens 1,16,4096 --tp 1."
        )
    named = [source.get(name) for source in (fields, config) for name in ("dtype", "torch_dtype")]
    dtype = settings.dtype or parse_dtype(str(next(filter(None, named), DType.BF16)))
    workload = Workload()
    if fields is not config:
        workload.note("Only the model's text_config was read.")
    if "quantization_config" in config:
        workload.note(f"The model's quantization_config was not read, so its layers are {dtype}.")
    for tp, tokens in product(dict.fromkeys(settings.tp), dict.fromkeys(settings.tokens)):
        for layer in _ARCHITECTURES[kind](_Model(fields, tp, settings.fused)):
            if layer.count:
                for call in layer.calls(tokens, dtype)[: 3 if settings.backward else 1]:
                    add_call(workload, call, layer.count, layer.name)
    return workload


@dataclass(frozen=True, slots=True)
class _Layer:
    name: str
    n: int
    k: int
    count: int
    bias: bool = False
    k_major: bool = True  # as nn.Linear; transformers' Conv1D keeps its weight the other way round
    experts: int = 0
    experts_per_token: int = 1

    def calls(self, tokens: int, dtype: DType) -> tuple[Call, Call, Call]:
        """The layer itself, then the gradients of its input and its weight."""
        m = tokens * self.experts_per_token
        matrix, n, k, weights = partial(Tensor.matrix, dtype), self.n, self.k, self.experts or 1
        offsets = Tensor.dense(DType.INT32, self.experts) if self.experts > 1 else None
        bias = Tensor.dense(dtype.product, n) if self.bias else None
        rows, cols = (n, k) if self.k_major else (k, n)  # of the weight as it is stored
        return (
            Call(matrix(m, k), matrix(k, n, not self.k_major, weights), bias=bias, offsets=offsets),
            Call(matrix(m, n), matrix(n, k, self.k_major, weights), offsets=offsets),
            Call(matrix(rows, m, row_major=False), matrix(m, cols), offsets=offsets),
        )


@dataclass(frozen=True, slots=True)
class _Model:
    fields: dict[str, Any]
    tp: int
    fused: bool

    def size(self, *names: str, default: int | None = None, least: int = 1) -> int:
        """The first of these fields that is set."""
        name = next((name for name in names if self.fields.get(name) is not None), names[0])
        value = default if self.fields.get(name) is None else self.fields[name]
        if type(value) is not int or value < least:
            raise ArgumentError(
                f"Expected {name} to be a whole number of {least} or more, but got {value!r}. {_ADVICE}"
            )
        return value

    def has(self, name: str) -> bool:
        return bool(self.fields.get(name))

    def shard(self, size: int, what: str) -> int:
        if size % self.tp:
            raise ArgumentError(f"Expected --tp to divide the {what} ({size}), but got {self.tp}.")
        return size // self.tp

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", "n_embd")

    @property
    def depth(self) -> int:
        return self.size("num_hidden_layers", "n_layer")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads", "n_head")

    def joined(self, parts: dict[str, int], count: int, bias: bool, separator: str) -> Iterator[_Layer]:
        """Layers that read the same input, which servers run as one."""
        for name, n in ({separator.join(parts): sum(parts.values())} if self.fused else parts).items():
            yield _Layer(name, n, self.hidden, count, bias)


def _attention(model: _Model, qkv_bias: bool = False, own_head_dim: bool = False) -> Iterator[_Layer]:
    """Where a family's defaults are not the usual ones, its config must state the field."""
    head_dim = model.size("head_dim", default=None if own_head_dim else model.hidden // model.heads)
    is_llama = model.fields["model_type"] == "llama"
    kv_heads = model.size("num_key_value_heads", default=model.heads if is_llama else None)
    q = model.shard(model.heads, "attention heads") * head_dim
    kv = (1 if kv_heads < model.tp else model.shard(kv_heads, "key and value heads")) * head_dim
    yield from model.joined({"q": q, "k": kv, "v": kv}, model.depth, qkv_bias or model.has("attention_bias"), "")
    yield _Layer("o", model.hidden, q, model.depth, model.has("attention_bias"))


def _latent_attention(model: _Model) -> Iterator[_Layer]:
    heads, depth, bias = model.shard(model.heads, "attention heads"), model.depth, model.has("attention_bias")
    plain, rotary, value = (model.size(f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v"))
    if model.has("q_lora_rank"):
        yield _Layer("q_a", model.size("q_lora_rank"), model.hidden, depth, bias)
        yield _Layer("q_b", heads * (plain + rotary), model.size("q_lora_rank"), depth)
    else:
        yield _Layer("q", heads * (plain + rotary), model.hidden, depth)
    yield _Layer("kv_a", model.size("kv_lora_rank") + rotary, model.hidden, depth, bias)
    yield _Layer("kv_b", heads * (plain + value), model.size("kv_lora_rank"), depth)
    yield _Layer("o", model.hidden, heads * value, depth, bias)


def _gated_mlp(model: _Model, count: int, width: int | None = None) -> Iterator[_Layer]:
    if count:
        width = model.shard(width or model.size("intermediate_size"), "intermediate size")
        yield from model.joined({"gate": width, "up": width}, count, model.has("mlp_bias"), "_")
        yield _Layer("down", model.hidden, width, count, model.has("mlp_bias"))


def _experts(model: _Model, count: int) -> Iterator[_Layer]:
    """Servers and transformers alike keep an expert's gate and up in one weight."""
    experts = model.size("num_experts", "n_routed_experts", "num_local_experts")
    width = model.shard(model.size("moe_intermediate_size", "intermediate_size"), "experts' intermediate size")
    routing: dict[str, Any] = {"experts": experts, "experts_per_token": model.size("num_experts_per_tok")}
    yield _Layer("router", experts, model.hidden, count)
    yield _Layer("expert_gate_up", 2 * width, model.hidden, count, **routing)
    yield _Layer("expert_down", model.hidden, width, count, **routing)


def _head(model: _Model) -> _Layer:
    return _Layer("head", -(-model.size("vocab_size") // model.tp), model.hidden, 1)


def _llama(model: _Model, **attention: bool) -> list[_Layer]:
    return [*_attention(model, **attention), *_gated_mlp(model, model.depth), _head(model)]


def _mixture(model: _Model, **attention: bool) -> list[_Layer]:
    step = model.size("decoder_sparse_step", default=1)
    dense_only = model.fields.get("mlp_only_layers") or []
    if not isinstance(dense_only, list) or any(type(index) is not int for index in dense_only):
        raise ArgumentError(f"Expected mlp_only_layers to be a list of layers, but got {dense_only}.")
    sparse = model.depth // step - sum(0 <= index < model.depth and (index + 1) % step == 0 for index in {*dense_only})
    layers = [*_attention(model, **attention), *_gated_mlp(model, model.depth - sparse), *_experts(model, sparse)]
    if model.has("shared_expert_intermediate_size"):
        layers += _gated_mlp(model, sparse, model.size("shared_expert_intermediate_size"))
        layers.append(_Layer("shared_router", 1, model.hidden, sparse))
    return [*layers, _head(model)]


def _deepseek(model: _Model) -> list[_Layer]:
    dense = min(model.size("first_k_dense_replace", least=0), model.depth)
    sparse = model.depth - dense
    shared_width = model.size("n_shared_experts", default=0, least=0) * model.size("moe_intermediate_size")
    shared = _gated_mlp(model, sparse if shared_width else 0, shared_width)
    return [*_latent_attention(model), *_gated_mlp(model, dense), *_experts(model, sparse), *shared, _head(model)]


def _gpt(model: _Model, k_major: bool, attention_bias: bool = True) -> list[_Layer]:
    hidden = model.hidden
    attention = model.shard(model.heads, "attention heads") * (hidden // model.heads)
    width = model.shard(model.size("n_inner", "intermediate_size", default=4 * hidden), "intermediate size")
    shapes = {
        "qkv": (3 * attention, hidden, attention_bias),
        "o": (hidden, attention, attention_bias),
        "up": (width, hidden, True),
        "down": (hidden, width, True),
    }
    return [*(_Layer(name, n, k, model.depth, bias, k_major) for name, (n, k, bias) in shapes.items()), _head(model)]


_ARCHITECTURES: dict[str, Callable[[_Model], list[_Layer]]] = {
    **dict.fromkeys(("llama", "mistral", "granite", "olmo", "olmo2", "smollm3"), _llama),
    **dict.fromkeys(("qwen2", "qwen2_vl", "qwen2_vl_text"), lambda model: _llama(model, qkv_bias=True)),
    **dict.fromkeys(("qwen2_5_vl", "qwen2_5_vl_text"), lambda model: _llama(model, qkv_bias=True)),
    **dict.fromkeys(("qwen3", "gemma", "gemma2", "gemma3_text"), lambda model: _llama(model, own_head_dim=True)),
    "phi3": lambda model: _llama(replace(model, fused=True)),
    **dict.fromkeys(("mixtral", "qwen3_moe", "olmoe"), _mixture),
    "qwen2_moe": lambda model: _mixture(model, qkv_bias=model.fields.get("qkv_bias", True)),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _deepseek),
    "gpt2": lambda model: _gpt(model, k_major=False),
    "gpt_neox": lambda model: _gpt(model, k_major=True, attention_bias=model.fields.get("attention_bias", True)),
}
