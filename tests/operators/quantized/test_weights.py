"""`quantize` and `QuantizedWeight` where no kernel runs: values, torch's operators, gradients, files and models."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from calling import assert_right
from safetensors.torch import load, save
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import tilewright.operators as ops
from tilewright.operators.quantized import plain

# With the most error that rounding normal weights may make, as a share of their norm.
FORMATS = {
    "int4-g128": (("int4",), {}, 0.12),
    "int4-g32-zp": (("int4",), {"group_size": 32, "zero_points": True}, 0.09),
    "int8": (("int8",), {}, 0.008),
    "int8-zp": (("int8",), {"zero_points": True}, 0.008),
    "fp8": (("fp8",), {}, 0.03),
    "fp8-g128": (("fp8",), {"group_size": 128}, 0.03),
    "fp8+fp8": (("fp8",), {"activations": "fp8"}, 0.03),
    "fp8-g128+fp8-ue8m0": (("fp8",), {"activations": "fp8-ue8m0", "group_size": 128}, 0.03),
    "mxfp4-g32": (("mxfp4",), {}, 0.125),
    "nvfp4-g16": (("nvfp4",), {}, 0.1),
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
every_format = pytest.mark.parametrize("name", FORMATS)


def quantised(name, *shape, dtype=torch.bfloat16):
    args, keywords, _ = FORMATS[name]
    weight = torch.randn(*shape, dtype=dtype) * 0.02
    return weight, ops.quantize(weight, *args, **keywords)


def as_documented(tensors, n, k):
    """The values by the layout of docs/quantization.md."""
    (name,) = tensors.keys() - {"scales", "zero_points", "row_scales", "order"}
    encoding, *rest = name.partition("+")[0].split("-")
    size, codes = int(rest[0][1:]) if rest and rest[0] != "zp" else k, tensors[name].long()
    codes = torch.stack([codes % 16, codes // 16], -1).flatten(-2)[..., :k] if encoding.endswith("4") else codes
    groups, rows = torch.arange(k) // size, torch.arange(n) // (128 if "+" in name else 1)
    if encoding.startswith("int"):
        middle = 2 ** (int(encoding[3]) - 1)
        values = codes - (tensors["zero_points"][..., groups] if "zero_points" in tensors else middle)
    else:
        values = codes.byte().view(torch.float8_e4m3fn).float() if encoding == "fp8" else E2M1[codes]
    if "scales" in tensors:
        scales = tensors["scales"].view(torch.float8_e4m3fn) if encoding == "nvfp4" else tensors["scales"]
        scales = scales.double()[..., rows, :][..., groups]
        values = values * (2 ** (scales - 127) if encoding == "mxfp4" else scales)
    return values.double() * tensors.get("row_scales", torch.ones(1))[..., None]


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_weight_is_rounded_closely_and_saved_as_documented(name, dtype, monkeypatch):
    monkeypatch.setattr(plain, "SLAB_ELEMENTS", 128 * 301)
    weight, packed = quantised(name, 2, 150, 301, dtype=dtype)
    values = packed.dequantize()
    assert (packed.format, packed.shape, type(values), values.dtype) == (name, weight.shape, torch.Tensor, dtype)
    assert (values - weight).float().norm() < FORMATS[name][2] * weight.float().norm()
    assert packed.nbytes < weight.numel() * (0.7 if "4" in name[:5] else 1.1)
    tensors = load(save(packed.tensors()))
    torch.testing.assert_close(values.double(), as_documented(tensors, 150, 301), rtol=2**-7, atol=1e-7)
    assert torch.equal(ops.QuantizedWeight.from_tensors(tensors, weight.shape, dtype).dequantize(), values)


@every_format
def test_rows_of_zeros_and_of_extremes_stay_finite(name):
    weight = torch.randn(3, 128, dtype=torch.bfloat16) * torch.tensor([0, 1e-30, 1e4], dtype=torch.bfloat16)[:, None]
    values = ops.quantize(weight, *FORMATS[name][0], **FORMATS[name][1]).dequantize()
    assert values.isfinite().all() and not values[0].any() and values[2].abs().max() > 1e4


def test_every_way_to_multiply():
    (_, weight), (_, experts) = quantised("int4-g32-zp", 128, 64), quantised("int8", 3, 24, 64)
    x, bias = torch.randn(2, 5, 64, dtype=torch.bfloat16), torch.randn(128, dtype=torch.bfloat16)
    exact = x.double() @ weight.dequantize().double().T
    for found in (ops.linear(x, weight), F.linear(x, weight), x @ weight.T, ops.gemm(x, weight.T)):
        assert_right(found, exact)
    with torch.inference_mode():
        assert torch.equal(weight[3, :9], weight.dequantize()[3, :9])
        assert_right(F.linear(x, weight, bias), exact + bias, roundings=2)
        assert_right(torch.addmm(bias, x[0], weight.t(), beta=2), exact[0] + 2 * bias, roundings=2)
    assert_right(F.linear(x[0, 0], weight), exact[0, 0])
    assert F.linear(x[:, :0], weight).shape == (2, 0, 128)
    gated = F.silu(exact[..., :64]) * exact[..., 64:]
    assert_right(ops.gated_linear(x, weight), gated, roundings=3)
    assert_right(ops.gated_linear(x, (weight[:64], weight[64:])), gated, roundings=3)
    assert_right(torch.cat(ops.sibling_linear(x, (weight[:40], weight[40:].dequantize())), -1), exact)
    offsets, rows = torch.tensor([3, 3, 10], dtype=torch.int32), x.flatten(0, 1)
    values = experts.dequantize().double()
    grouped = torch.cat([rows[:3].double() @ values[0].T, rows[3:].double() @ values[2].T])
    assert_right(ops.grouped_gemm(rows, experts.mT, offsets), grouped)
    assert_right(torch._grouped_mm(rows, experts.mT, offsets), grouped)
    assert_right(ops.gemm(weight, x[0].T), exact[0].T)


@pytest.mark.parametrize("linear", [F.linear, ops.linear])
def test_gradients_reach_the_input_and_the_bias(linear):
    _, weight = quantised("nvfp4-g16", 24, 64, dtype=torch.float64)
    x, bias = (torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 64), (24,)))
    found, exact = (
        torch.autograd.grad(linear(x, each, bias).square().sum(), (x, bias))
        for each in (nn.Parameter(weight), weight.dequantize())
    )
    torch.testing.assert_close(found, exact)


def test_gradients_pass_gates_and_groups():
    _, weight = quantised("int4-g128", 2, 32, 64, dtype=torch.float64)
    x, offsets = torch.randn(6, 64, dtype=torch.float64, requires_grad=True), torch.tensor([2, 6], dtype=torch.int32)
    for product in (lambda w: ops.gated_linear(x, w[0]), lambda w: ops.grouped_gemm(x, w.mT, offsets)):
        found, exact = (torch.autograd.grad(product(w).square().sum(), x) for w in (weight, weight.dequantize()))
        torch.testing.assert_close(found, exact)


def test_what_only_torch_can_follow_takes_the_dequantised_weight():
    _, weight = quantised("int4-g128", 16, 128, dtype=torch.float64)
    x, tangent = torch.randn(2, 3, 128, dtype=torch.float64)
    for linear in (F.linear, ops.linear):
        linear(x, weight)
        _, found = torch.func.jvp(partial(linear, weight=weight), (x,), (tangent,))
        torch.testing.assert_close(found, tangent @ weight.dequantize().T)
    torch.testing.assert_close(torch._neg_view(x) @ weight.T, -x @ weight.dequantize().T)


def test_splitting_keeps_rows_and_experts_quantised():
    _, weight = quantised("int4-g128", 2, 192, 128)
    for split in (torch.unbind, partial(torch.chunk, chunks=3, dim=1), lambda each: each.mT.split([128, 64], -1)):
        for found, exact in zip(split(weight), split(weight.dequantize()), strict=True):
            assert type(found) is ops.QuantizedWeight and torch.equal(found.dequantize(), exact)
    assert torch.equal(weight.chunk(2, -1)[1], weight.dequantize()[..., 64:])


def test_its_memory_can_be_shared_but_not_exported():
    weight = quantised_model().share_memory()[0].weight
    assert weight.is_shared() and all(part.is_shared() for part in weight._parts)
    with pytest.raises(ops.UnsupportedError, match="dequantize"):
        torch.from_dlpack(weight)


def test_autocast_takes_a_wide_weight_as_it_is():
    _, weight = quantised("int4-g128", 16, 128, dtype=torch.float32)
    x = torch.randn(3, 128)
    with torch.autocast("cpu"):
        for found in (F.linear(x, weight), F.linear(x.requires_grad_(), weight)):
            assert_right(found, x.bfloat16().double() @ weight.dequantize().double().T)


def test_flop_counters_count_a_traced_product():
    layer, x = ops.quantize(nn.Linear(64, 32), "int4"), torch.randn(6, 64)
    traced = torch.export.export(layer, (x,)).run_decompositions().module()
    with FlopCounterMode(display=False) as counter:
        traced(x)
    assert counter.get_flop_counts()["Global"] == {torch.ops.tilewright.quantized_gemm: 2 * 6 * 32 * 64}


def test_a_weight_cannot_be_changed():
    _, weight = quantised("int8", 8, 32)
    layer = nn.Linear(32, 8)
    layer.weight = nn.Parameter(weight)
    assert not layer.requires_grad_().weight.requires_grad
    changes = [lambda: weight.add_(1), lambda: weight.copy_(weight + 1)]
    changes += [lambda: weight.__setitem__((0, 0), 1), lambda: setattr(weight, "data", weight + 1)]
    changes += [lambda: torch._foreach_mul_([weight], 2), lambda: torch.ones(8, 32, out=weight)]
    for change in changes:
        with pytest.raises(ops.UnsupportedError, match="no change to a quantised weight"):
            change()


def test_a_converted_weight_is_a_copy():
    weight, other = (quantised("int8", 8, 32)[1] for _ in range(2))
    values, copies = weight.dequantize(), (weight.to(copy=True), weight.float(), weight.clone())
    assert torch.equal(weight.copy_(other).dequantize(), other.dequantize())
    assert all(torch.equal(each.dequantize().bfloat16(), values) for each in copies)


def quantised_model(name="int4-g32-zp"):
    model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 8, bias=False)).bfloat16()
    return ops.quantize(model, *FORMATS[name][0], **FORMATS[name][1])


def through_torch_save(value, **keywords):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **keywords)


@pytest.mark.parametrize("name", ["int4-g32-zp", "fp8-g128+fp8-ue8m0", "nvfp4-g16"])
def test_a_model_survives_every_kind_of_copy(name):
    model, x = quantised_model(name), torch.randn(3, 64, dtype=torch.bfloat16)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).float().bfloat16()]
    copies += [quantised_model(name), quantised_model(name), quantised_model("int8").to("meta")]
    copies[-3].load_state_dict(through_torch_save(model.state_dict(), weights_only=True))
    flat = load(save(ops.QuantizedWeight.to_plain(model.state_dict())))
    copies[-2].load_state_dict(ops.QuantizedWeight.from_plain(flat, model))
    copies[-1].load_state_dict(ops.QuantizedWeight.from_plain(flat, copies[-1]), assign=True)
    for each in copies:
        assert isinstance(each[0].weight, nn.Parameter) and each[0].weight.format == name
        assert each[0].weight._parts[0].data_ptr() != model[0].weight._parts[0].data_ptr()
        assert torch.equal(each(x), model(x))
    torch.testing.assert_close(copy.deepcopy(model).half()(x.half()), model(x).half(), rtol=0.02, atol=0.01)
    with pytest.raises(RuntimeError, match="assign=True"):
        quantised_model("int8").load_state_dict(model.state_dict())
    with pytest.raises(ops.UnsupportedError, match="to_plain"):
        save(model.state_dict())


def test_a_model_keeps_what_is_ignored_or_tied():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(8, 32),
            **{name: nn.Linear(32, 8) for name in ("a", "b", "c", "head", "modules_to_save")},
        }
    )
    model.head.weight, model.b.weight = model.embed.weight, model.a.weight
    ops.quantize(model, "int8", ignore=iter(["c"]))
    assert [name for name, each in model.items() if type(each.weight) is ops.QuantizedWeight] == ["a", "b"]
    assert model.a.weight is model.b.weight and model.head.weight is model.embed.weight


def test_a_model_is_left_whole_if_a_weight_is_not_finite():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(ops.ArgumentError, match=r"1\.weight holds"):
        ops.quantize(model, "int8")
    assert type(model[0].weight) is nn.Parameter


@pytest.mark.parametrize(
    ("target", "format", "keywords", "message"),
    [
        (torch.ones(4, 8), "int3", {}, "among int4"),
        (torch.ones(4, 8), "int4", {"group_size": 48}, "not 48"),
        (torch.ones(4, 8), "fp8", {"zero_points": True}, "no zero points"),
        (torch.ones(4, 8), "int8", {"activations": "fp8"}, "for FP8 activations"),
        (torch.ones(4, 8), "fp8", {"activations": "int8"}, "'int8'"),
        (torch.ones(8), "int8", {}, r"\(N, K\)"),
        (torch.ones(4, 8, dtype=torch.int8), "int8", {}, "torch.int8"),
        (torch.full((4, 8), torch.inf), "int8", {}, "finite"),
        (torch.full((4, 8), -65000.0).half(), "int4", {}, "below 32752"),
        (nn.Linear(4, 4), "int8", {"ignore": ["mlp"]}, "'mlp' matches none"),
        (nn.ReLU(), "int8", {}, "found none"),
    ],
)
def test_bad_input_is_named(target, format, keywords, message):
    with pytest.raises(ops.TilewrightError, match=message):
        ops.quantize(target, format, **keywords)


def test_damaged_tensors_are_refused():
    tensors = quantised("int4-g32-zp", 8, 64)[1].tensors()
    damaged = [{"scales": tensors["scales"][:, :1]}, {"order": torch.zeros(64, dtype=torch.int32)}, {"more": 0}]
    with pytest.raises(ops.ArgumentTypeError, match="scales to be a tensor"):
        ops.QuantizedWeight.from_tensors(tensors | {"scales": 3}, (8, 64), torch.bfloat16)
    for given in (*(tensors | each for each in damaged), {k: v for k, v in tensors.items() if k != "zero_points"}):
        with pytest.raises(ops.ArgumentError):
            ops.QuantizedWeight.from_tensors(given, (8, 64), torch.bfloat16)
