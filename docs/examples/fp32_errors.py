"""fp32 on the tensor cores beside torch's, on data of many kinds. It prints the table of docs/benchmarks.md."""

import statistics
import time
from collections.abc import Callable

import torch

import tilewright.operators as ops

SHAPES = [(4096, 4096, 4096), (4096, 4096, 256), (1024, 1024, 2048)]
ROUNDS, BURST_FLOPS, REST_S = 5, 1e11, 0.025

Draw = Callable[[int, int], torch.Tensor]


def normal(rows: int, k: int) -> torch.Tensor:
    return torch.randn(rows, k, device="cuda")


def uniform(rows: int, k: int) -> torch.Tensor:
    return torch.rand(rows, k, device="cuda")


def distance(rows: int, k: int) -> torch.Tensor:
    """From the diagonal."""
    return (torch.arange(rows, device="cuda")[:, None] % k - torch.arange(k, device="cuda")).abs()


def dense_to(share: float) -> Draw:
    return lambda rows, k: normal(rows, k) * (uniform(rows, k) < share)


def with_nonzeros(count: int) -> Draw:
    return lambda rows, k: normal(rows, k) * (uniform(rows, k).argsort() < count)


def even_places(rows: int, k: int) -> torch.Tensor:
    return normal(rows, k) * (torch.arange(k, device="cuda") % 2 == 0)


def odd_places_and(count: int) -> Draw:
    return lambda rows, k: torch.stack([with_nonzeros(count)(rows, k // 2), normal(rows, k // 2)], 2).flatten(1)


def ending_in(number: float, count: int | None) -> Draw:
    def draw(rows: int, k: int) -> torch.Tensor:
        numbers = normal(rows, k)
        numbers[:count, -1] *= number
        return numbers

    return draw


def at_ends(first: float, last: float) -> Draw:
    def draw(rows: int, k: int) -> torch.Tensor:
        numbers = normal(rows, k)
        numbers[:, 0], numbers[:, -1] = first, last * (1 + uniform(rows, 1)[:, 0])
        return numbers

    return draw


DATA: dict[str, tuple[Draw, Draw]] = {
    "normal": (normal, normal),
    "uniform from 0 to 1": (uniform, uniform),
    "a diagonal A": (lambda rows, k: normal(rows, k) * (distance(rows, k) == 0), normal),
    "four numbers in each column of B": (normal, with_nonzeros(4)),
    "A is 10% dense": (dense_to(0.1), normal),
    "both are 10% dense": (dense_to(0.1), dense_to(0.1)),
    "both are 2% dense": (dense_to(0.02), dense_to(0.02)),
    "half-dense lines that meet in two places": (even_places, odd_places_and(2)),
    "the same, in one place": (even_places, odd_places_and(1)),
    "A is a softmax of logits of deviation 30": (lambda rows, k: (30 * normal(rows, k)).softmax(1), normal),
    "A falls tenfold a place from its diagonal": (lambda rows, k: normal(rows, k) * 0.1 ** distance(rows, k), normal),
    "a positive band of 128 numbers": (lambda rows, k: uniform(rows, k) * (distance(rows, k) < 64), uniform),
    "one row of A ends in a dominant term": (ending_in(1e4, 1), normal),
    "every row does": (ending_in(1e4, None), normal),
    "A begins and ends 500 times as large, and B begins with a zero": (at_ends(500, 500), at_ends(0, 1)),
}


def speed_up(a: torch.Tensor, b: torch.Tensor) -> float:
    """Back to back, in rested bursts."""
    calls, graphs = max(1, round(BURST_FLOPS / (2 * a.numel() * b.shape[1]))), []
    for multiply in (torch.mm, ops.gemm):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(calls):
                multiply(a, b)
        graphs.append(graph)
    return statistics.median(time_ms(graphs[0]) / time_ms(graphs[1]) for _ in range(ROUNDS))


def time_ms(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    time.sleep(REST_S)
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def cell(a: torch.Tensor, b: torch.Tensor) -> str:
    exact = a.double() @ b.double()
    ours, torchs = ((multiply(a, b) - exact).norm(dim=1) / exact.norm(dim=1) for multiply in (ops.gemm, torch.mm))
    ours, torchs = ours.nan_to_num(), torchs.nan_to_num()  # rows of zeros
    return f"{ours.mean() * 1e8:.1f} ({torchs.mean() * 1e8:.1f}); {ours.max() / torchs.max():.2f}; {speed_up(a, b):.2f}"


torch.manual_seed(0)
print(f"{torch.cuda.get_device_name()}: a row's mean error in 1e-8 (torch's); worst row over torch's; speed-up")
print("| Data |", " | ".join("x".join(map(str, shape)) for shape in SHAPES), "|\n|---|" + "---|" * len(SHAPES))
with ops.options(fallback=False):
    for name, (draw_a, draw_b) in DATA.items():
        print(f"| {name} |", " | ".join(cell(draw_a(m, k), draw_b(n, k).T) for m, n, k in SHAPES), "|")
