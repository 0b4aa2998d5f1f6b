"""Races against bf16 torch: `layers` with FP8 activations, or a compiled `decode` step in int4."""

import random
import sys
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from statistics import geometric_mean, median

import torch
from torch.nn import functional

import tilewright.operators as ops
from tilewright.tuner.bench.models.cases import Kind, read_cases
from tilewright.tuner.bench.models.steps import Decode
from tilewright.tuner.bench.models.ways import Setup, Way

LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LLAMA_70B = [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)]
TOKENS = (128, 256, 2048, 4096)
COLD_BYTES = 200 << 20  # of weights that are taken in turn, so that none is in L2
BURST_US = 1000
ROUNDS = 5


def captured(work, rewind=lambda: None):
    work()
    rewind()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph, rewind, work  # the last keeps the graph's operands alive


def race(sides):
    """Each side's median in milliseconds. A timed replay follows a rest and one other replay."""
    times_ms = defaultdict(list)
    for name in [name for _ in range(ROUNDS) for name in random.sample(list(sides), len(sides))]:
        (graph, rewind, _), start, end = sides[name], *(torch.cuda.Event(enable_timing=True) for _ in range(2))
        rewind()
        time.sleep(0.025)
        graph.replay(), start.record(), graph.replay(), end.record(), end.synchronize()
        times_ms[name].append(start.elapsed_time(end))
    return {name: median(each) for name, each in times_ms.items()}


def multiply(inputs, weights, small):
    """With each weight at least once."""
    rough_us = max(len(inputs[0]) / 400e6, 1 / 2e6) * weights[0].numel()
    for x, weight in islice(cycle(zip(inputs, weights, strict=True)), max(len(weights), round(BURST_US / rough_us))):
        small.add_(1)  # a model has other kernels between its products
        functional.linear(x, weight)


def layers():
    draw = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    for n, k in LLAMA_8B + LLAMA_70B:
        weights = {"bf16": [draw(n, k) for _ in range(-(-COLD_BYTES // (n * k)))]}
        for name, size in (("rows", 0), ("blocks", 128)):
            weights[name] = [ops.quantize(each, "fp8", group_size=size, activations="fp8") for each in weights["bf16"]]
        for m in TOKENS:
            inputs, small = [draw(m, k) for _ in weights["bf16"]], draw(1024)
            yield f"M = {m}", {name: captured(partial(multiply, inputs, own, small)) for name, own in weights.items()}


def decode():
    """With as small a part of the vocabulary as of the layers, so that the bf16 head keeps its share of the bytes."""
    case = next(case for case in read_cases("models", []) if case.kind is Kind.DECODE)
    vocabulary = case.config["vocab_size"] * case.layers // case.config["num_hidden_layers"]
    case, sides = replace(case, config=case.config | {"vocab_size": vocabulary}), {}
    for name, way in (("bf16", None), ("int4, our back end", Way.BACKEND), ("int4, Inductor", None)):
        step = Decode(case, torch.device("cuda"))
        if name != "bf16":
            ops.quantize(step.model, "int4")
            del step.weights  # which holds the bf16 ones
        sides[name] = captured(step.prepared(Setup(way)), step.rewind)
    yield case.name, sides


def report(races):
    ratios = defaultdict(list)
    for group, sides in races:
        times_ms = race(sides)
        for name in list(sides)[1:]:
            ratios[group, name].append(times_ms["bf16"] / times_ms[name])
    for (group, name), each in ratios.items():
        print(f"{group}, {name}: {geometric_mean(each):.2f} times bf16, and {min(each):.2f} at worst")


if __name__ == "__main__":
    report({"layers": layers, "decode": decode}[sys.argv[1]]())
