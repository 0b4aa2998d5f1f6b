"""`ops.linear_cross_entropy` against unfused torch: in fp64 for its meaning, and in 16 bits for its error."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import tilewright.operators as ops
from tilewright import tuner
from tilewright.operators.cross_entropy import carry, chunks, custom_op, gradient, products

BF16, FP16, FP64 = torch.bfloat16, torch.float16, torch.float64
HERE = "cuda" if torch.cuda.is_available() else "cpu"


def as_fp64(tensor):
    return None if tensor is None else tensor.double()


def in_chunks_of(rows):
    return partial(ops.linear_cross_entropy, options=SimpleNamespace(batch_chunk_size=rows))


def unfused(x, weight, target, linear_bias=None, **keywords):
    logits = functional.linear(x, weight, linear_bias)
    return functional.cross_entropy(logits.to(products.wide(logits.dtype)), target, **keywords)


def operands(rows=21, classes=37, width=16, dtype=FP64, device=HERE):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, width), torch.randn(classes, width) / width**0.5, torch.randn(classes)
    return *(each.to(device, dtype) for each in (x, weight, bias)), torch.randint(classes, (rows,)).to(device)


def results(function, x, w, bias, target, of_loss=0.7, wanted=(True, True, True), **keywords):
    """The loss and its gradients."""
    x, w, bias = (
        it if it is None else it.detach().requires_grad_(needs) for it, needs in zip((x, w, bias), wanted, strict=True)
    )
    loss = function(x, w, target, linear_bias=bias, **keywords)
    leaves = [each for each in (x, w, bias) if each is not None and each.requires_grad]
    of_losses = of_loss * torch.linspace(1, -2, loss.numel()).reshape(loss.shape).to(loss)
    return loss.detach(), *(torch.autograd.grad(loss, leaves, of_losses) if leaves else ())


def with_class_weight(function, class_weight):
    if function is unfused:
        return lambda *given, linear_bias, **rest: functional.cross_entropy(
            functional.linear(*given[:2], linear_bias), given[2], class_weight, **rest
        )
    return partial(function, weight=class_weight)


def assert_like_torch(function, *given, class_weight=None, **keywords):
    ours, torchs = (results(with_class_weight(it, class_weight), *given, **keywords) for it in (function, unfused))
    torch.testing.assert_close(ours, torchs, rtol=1e-10, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("ignore_index", [-100, 3])
def test_every_keyword_means_what_it_does_in_torch(reduction, smoothing, weighted, ignore_index, monkeypatch):
    monkeypatch.setattr(products, "LEAST_BLOCK_ELEMENTS", 1)  # three blocks of classes
    x, weight, bias, target = operands(classes=150)
    target[::4] = ignore_index
    keywords = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": ignore_index}
    assert_like_torch(
        in_chunks_of(8), x, weight, bias, target, class_weight=bias.abs() if weighted else None, **keywords
    )


@pytest.mark.parametrize("wanted", [(True, False, False), (False, True, False), (False, False, True), (False,) * 3])
@pytest.mark.parametrize("rows", [1, 20, 100])
def test_any_of_the_gradients_in_any_chunks(wanted, rows):
    assert_like_torch(in_chunks_of(rows), *operands(), wanted=wanted)


@pytest.mark.parametrize("shape", [(1, 37, 16), (21, 1, 16), (21, 37, 1), (0, 37, 16)])
def test_the_smallest_sizes(shape):
    assert_like_torch(in_chunks_of(8), *operands(*shape))


def test_ignored_rows_masked_classes_and_huge_logits():
    x, weight, bias, target = operands()
    assert_like_torch(in_chunks_of(8), x, weight, bias, torch.full_like(target, -100))
    assert_like_torch(in_chunks_of(8), x * 1e3, weight, bias, target)
    bias[1:] = -torch.inf
    assert_like_torch(in_chunks_of(8), x, weight, bias, target * 0)
    assert_like_torch(in_chunks_of(8), x, weight, bias, target, reduction="none")


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_an_overflow_reaches_the_loss_and_the_gradients(bad, dtype):
    x, weight, bias, target = operands(dtype=dtype)
    bias[target[0]] = bad
    found = results(in_chunks_of(8), x, weight, bias, target[:1].expand(21))
    assert not any(each.isfinite().all() for each in found)


def test_leading_axes_strides_and_narrow_indices():
    x, weight, _, target = operands(rows=24)
    expected = unfused(x, weight, target, reduction="none")
    x, weight, target = x.T.contiguous().T, weight.T.contiguous().T, target.int()
    losses = in_chunks_of(8)(x.unflatten(0, (4, 6)), weight, target.view(4, 6), reduction="none")
    torch.testing.assert_close(losses, expected.view(4, 6))
    torch.testing.assert_close(ops.linear_cross_entropy(x[2], weight, target[2], reduction="none"), expected[2])


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="torch has it from 2.13.")
def test_it_takes_the_calls_of_torch_s_own():
    x, weight, bias, target = operands(classes=36)
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=8)
    for given, keywords in [
        ((x, weight, target), {"linear_bias": bias, "weight": bias.abs(), "options": options}),
        ((x, weight, torch.rand(21, 36).to(x).softmax(1)), {"label_smoothing": 0.1}),
        ((x, weight.view(12, 3, 16), target[:, None].expand(21, 3) % 12), {"reduction": "none"}),
    ]:
        expected = functional.linear_cross_entropy(*given, **keywords)
        torch.testing.assert_close(ops.linear_cross_entropy(*given, **keywords), expected)


def hard(kind, rows, classes, dtype):
    x, weight, _, target = operands(rows, classes, 64, torch.float32)
    places = torch.arange(rows, device=HERE)
    if kind == "sure":
        x += 20 * weight[target]
    elif kind == "outliers":
        x[:, 3], weight[:, 3] = x[:, 3] * 3000, weight[:, 3] / 3000
    elif kind in ("sorted", "periodic"):  # four likely classes, whose terms all but cancel
        x, weight = x / 8 + 1, weight / 64
        weight[4:] -= 0.5
        target = places * 4 // rows if kind == "sorted" else places % 4
    elif kind == "one class":
        x, target = x.abs() * 200, target * 0
        weight /= 200
    elif kind in ("huge", "tiny"):
        scale = torch.finfo(dtype).max ** (0.5 if kind == "huge" else -0.5)
        x, weight = x * scale, weight / scale
    return x.to(dtype), weight.to(dtype), None, target


def errors(function, given, **keywords):
    exact = results(unfused, *(each.double() for each in given[:2]), *given[2:], **keywords)
    found = results(function, *given, **keywords)
    return torch.stack(
        [torch.dist(each.double(), truth) / truth.norm() for each, truth in zip(found, exact, strict=True)]
    )


@pytest.mark.parametrize("kind", ["normal", "sure", "outliers", "sorted", "periodic", "one class", "huge", "tiny"])
@pytest.mark.parametrize(("dtype", "count"), [(BF16, 4), (BF16, carry.MOST_FP16_CARRIES + 1), (BF16, 20), (FP16, 4)])
def test_the_error_is_no_more_than_torch_s(kind, dtype, count):
    rows, classes = (8192, 5001) if HERE == "cuda" else (512, 301)
    given, of_loss = hard(kind, rows, classes, dtype), 1.0 if dtype is BF16 else 64.0
    ours = errors(partial(in_chunks_of(-(-rows // count)), out_dtype=torch.float32), given, of_loss=of_loss)
    torchs = errors(unfused, given, of_loss=of_loss)
    assert ours[0] <= 1.1 * torchs[0] + 1e-4
    assert (ours[1:] <= 1.1 * torchs[1:]).all(), ours / torchs


@pytest.mark.parametrize("every_term", [False, True])
def test_our_kernels_take_every_step_with_ragged_edges(device, kernels_only, every_term):
    x, weight, bias, target = operands(70, 301, 64, BF16, device)
    target[::7] = -100
    bias[128:256] = -30 if every_term else -torch.inf  # whole tiles
    target[(target >= 128) & (target < 256)] = 300
    class_weight, keywords = (bias.abs().sqrt(), {"label_smoothing": 0.1}) if every_term else (None, {})
    ours = with_class_weight(in_chunks_of(24), class_weight)
    found = results(ours, x, weight, bias, target, wanted=(True, True, every_term), **keywords)
    torchs = with_class_weight(unfused, None if class_weight is None else class_weight.double())
    exact = results(torchs, x.double(), weight.double(), bias.double(), target, **keywords)
    for each, truth in zip(found, exact, strict=False):
        assert torch.dist(each.double(), truth) < 2**-7 * truth.norm()


@pytest.mark.parametrize(("dtype", "weighted"), [(BF16, False), (BF16, True), (FP16, True)])
def test_the_kernel_s_gradient_and_sums_are_torch_s(device, kernels_only, dtype, weighted, monkeypatch):
    rows, classes = 135, 301  # the last run is ragged, and so is the last vector
    padded = (4 * torch.randn(rows, 320, device=device)).to(dtype)
    padded[:, classes:], padded[:, 5] = torch.nan, -torch.inf
    target = torch.randint(classes, (rows, 1), device=device).index_fill(0, torch.tensor([0], device=device), 300)
    logits, (hit, smoothed, spread, reach) = padded[:, :classes].float(), torch.rand(4, rows, 1, device=device)
    log_sums = [each.logsumexp(1, True) for each in (logits, logits.scatter(1, target, -torch.inf))]
    class_weight = torch.rand(classes, device=device) if weighted else None
    terms = gradient.Terms(target.int(), *log_sums, hit + smoothed, hit, smoothed, spread / classes, class_weight)
    expected = padded.double()
    expected_sums = gradient.to_gradient(
        expected, classes, gradient.Terms(terms[0], *map(as_fp64, terms[1:])), True, reach
    )
    monkeypatch.delattr(gradient, "_on_torch")
    sums = gradient.to_gradient(padded, classes, terms, True, reach)
    torch.testing.assert_close(
        padded[:, :classes].double(), expected[:, :classes], rtol=torch.finfo(dtype).eps, atol=1e-6
    )
    torch.testing.assert_close([*map(as_fp64, sums)], expected_sums, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_inputs_bit_for_bit():
    x, weight, bias, target = operands(4096, 5001, 64, BF16)
    x.requires_grad_()
    weight.requires_grad_()

    def step():
        return torch.autograd.grad(ops.linear_cross_entropy(x, weight, target, linear_bias=bias), (x, weight))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    target.copy_(target.flip(0))
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)


def test_a_recording_on_the_meta_device_has_the_products_of_a_chunk():
    with tuner.record() as workload:
        results(ops.linear_cross_entropy, *operands(2048, 2048, 64, BF16, "meta"))
    shapes = {(each.m, each.n, each.k) for each in workload.problems}
    assert shapes == {(1024, 2048, 64), (1024, 64, 2048), (2048, 64, 1024)}


def test_a_rare_class_keeps_its_digits_beside_a_common_one():
    x, weight, bias, target = operands(256, 64, dtype=BF16)
    bias -= torch.arange(64, device=HERE)
    found = [results(it, x, weight, bias, target * 0)[2].double() for it in (in_chunks_of(32), unfused)]
    assert found[1][-1].abs().max() < 1e-25
    assert ((found[0] - found[1]).norm(dim=1) < 2**-4 * found[1].norm(dim=1)).all()


def test_a_sure_prediction_keeps_its_tiny_loss():
    x, weight = torch.ones(1, 1, device=HERE), torch.tensor([[50.0], [20.0]], device=HERE)
    loss, _, of_weight = results(ops.linear_cross_entropy, x, weight, None, torch.tensor([0], device=HERE), of_loss=1)
    assert [loss.item(), *of_weight.flatten().tolist()] == pytest.approx([9.3576e-14, -9.3576e-14, 9.3576e-14], 1e-4, 0)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_an_offset_that_all_logits_share_costs_no_digits(smoothing):
    x, weight, bias, target = operands(dtype=torch.float32)
    given = x.round(), (4 * weight).round() / 4, bias.round() + 1e5, target  # every logit is exact
    found = results(in_chunks_of(8), *given, label_smoothing=smoothing)
    torch.testing.assert_close(found, results(unfused, *given, label_smoothing=smoothing), rtol=1e-5, atol=1e-6)


def test_a_graph_that_is_kept_gives_the_same_bits_again():
    x, weight, _, target = operands(dtype=BF16)
    loss = in_chunks_of(8)(x.requires_grad_(), weight.requires_grad_(), target)
    found = [torch.autograd.grad(loss, (x, weight), retain_graph=keep) for keep in (True, True, False)]
    found.append(results(in_chunks_of(8), x, weight, None, target, of_loss=1)[1:])
    torch.testing.assert_close(found[1:], found[:-1], rtol=0, atol=0)


def test_the_peak_of_memory_is_under_a_third_of_the_logits_even_through_torch(monkeypatch):
    monkeypatch.setattr(chunks, "FEWEST_ROWS", 128)
    monkeypatch.setattr(chunks, "WHOLE_BYTES", 0)
    monkeypatch.setattr(products, "LEAST_BLOCK_ELEMENTS", 1)
    given = operands(768, 1024, 8, torch.float32, "cpu")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        results(ops.linear_cross_entropy, *given)
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())])
    assert 128 * 1024 * 4 < changes.cumsum(0).max() < 768 * 1024 * 4 / 3


def test_autocast_multiplies_in_16_bits_and_keeps_the_loss_and_the_gradients_in_fp32():
    given = operands(dtype=torch.float32)
    with torch.autocast(HERE, BF16):
        ours = results(in_chunks_of(8), *given)
    narrow = results(partial(in_chunks_of(8), out_dtype=torch.float32), *(it.to(BF16) for it in given[:3]), given[3])
    torch.testing.assert_close(ours, [each.float() for each in narrow], rtol=0, atol=0)


def test_second_derivatives_transforms_and_checkpoints():
    x, weight, bias, target = operands(5, 4, 3)
    loss = partial(in_chunks_of(2), target=target)
    leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
    assert torch.autograd.gradcheck(loss, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, leaves)
    torch.testing.assert_close(torch.func.grad(loss)(x, weight), torch.func.grad(unfused)(x, weight, target))
    assert_like_torch(partial(checkpoint, in_chunks_of(2), use_reentrant=False), x, weight, bias, target)

    def mapped(function):
        return lambda x, weight, target, **rest: torch.vmap(lambda x: function(x, weight, target, **rest))(x)

    pair = torch.stack([x, -x]), weight, bias, target
    torch.testing.assert_close(results(mapped(in_chunks_of(2)), *pair), results(mapped(unfused), *pair))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_compiled_graph_serves_many_sizes(reduction, monkeypatch):
    monkeypatch.setattr(chunks, "WHOLE_BYTES", 0)
    monkeypatch.setattr(chunks, "FEWEST_ROWS", 128)
    torch.compiler.reset()
    backend = "inductor" if HERE == "cuda" else "aot_eager"
    compiled = torch.compile(ops.linear_cross_entropy, backend=backend, fullgraph=True, dynamic=True)
    for stance, rows in [("default", 300), ("fail_on_recompile", 700)]:
        given = operands(rows, dtype=BF16)
        with torch.compiler.set_stance(stance):
            found = results(compiled, *given, reduction=reduction)
        torch.testing.assert_close(found, results(ops.linear_cross_entropy, *given, reduction=reduction))


def test_the_operator_is_what_it_declares():
    x, weight, bias, target = operands(dtype=BF16)
    given = x, weight, bias, target, None, -100, 0.0, "mean", None, [True] * 3, 8, ""
    torch.library.opcheck(custom_op.operator, given, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.parametrize("index", [-1, 37, 2**32])
def test_a_target_out_of_range_is_an_error(index):
    x, weight, _, target = operands(device="cpu")
    with pytest.raises(RuntimeError, match=f"index {index} is out of bounds"):
        ops.linear_cross_entropy(x, weight, target.index_fill(0, torch.tensor(5), index))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "max"}, "one of mean, sum, none"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"ignore_index": 0.5}, "an int or None"),
        ({"options": 8}, "options to have a batch_chunk_size"),
        ({"options": SimpleNamespace(batch_chunk_size=0)}, "1 or more"),
        ({"target": [1, 2]}, "target to be a tensor"),
        ({"target": torch.zeros(20, dtype=torch.long)}, r"shape \[21\], but got \[20\]"),
        ({"target": torch.zeros(21, dtype=torch.bool)}, "int64 classes"),
        ({"target": torch.zeros(21, 37), "ignore_index": 0}, "no ignore_index"),
        ({"linear_weight": torch.zeros(37, 16)}, "linear_weight in torch.float64"),
        ({"linear_weight": torch.zeros(16, 37, dtype=FP64)}, r"\[classes, K\]"),
        ({"linear_bias": torch.zeros(37, device="meta")}, "linear_bias on cpu"),
        ({"weight": torch.zeros(36)}, r"shape \[37\]"),
    ],
)
def test_a_mistake_is_named(change, message):
    x, weight, _, target = operands(device="cpu")
    with pytest.raises(ops.TilewrightError, match=message):
        ops.linear_cross_entropy(**{"input": x, "linear_weight": weight, "target": target} | change)
