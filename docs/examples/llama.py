"""A model of Llama 3 8B's shapes with random weights, patched against unpatched: a decode step and a prefill."""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

import tilewright.operators as ops

WIDTH, HIDDEN, VOCABULARY, HEADS, KV_HEADS, HEAD_WIDTH = 4096, 14336, 128256, 32, 8, 128
ROUNDS = 7


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Layer(nn.Module):
    def __init__(self, batch: int, length: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.q, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(WIDTH, KV_HEADS * HEAD_WIDTH, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.cache = torch.randn(2, batch, KV_HEADS, length, HEAD_WIDTH)

    def forward(self, x: torch.Tensor, start: int, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        h, end = self.attention_norm(x), start + x.shape[1]
        q, k, v = (project(h).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for project in (self.q, self.k, self.v))
        keys, values = self.cache[:, : len(x), :, :end]
        keys[:, :, start:], values[:, :, start:] = rotated(k, cos, sin), v
        h = functional.scaled_dot_product_attention(
            rotated(q, cos, sin), keys, values, is_causal=start == 0, enable_gqa=True
        )
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, layers: int, batch: int, length: int) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH, 1e-5)
        self.layers = nn.ModuleList(Layer(batch, length) for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        rates = 500_000 ** -(torch.arange(0, HEAD_WIDTH, 2).float() / HEAD_WIDTH)
        angles = torch.outer(torch.arange(length).float(), rates).repeat(1, 2)
        self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def forward(self, tokens: torch.Tensor, start: int) -> torch.Tensor:
        """The logits of the next token, after a prompt (at 0) or one more token."""
        x, places = self.embedding(tokens), slice(start, start + tokens.shape[1])
        for layer in self.layers:
            x = layer(x, start, self.cos[places], self.sin[places])
        return self.head(self.norm(x[:, -1]))


Step = Callable[[], torch.Tensor]


def graphed(step: Step) -> Step:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()
    return lambda: graph.replay() or logits


def time_ms(step: Step, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def compare(name: str, unpatched: Step, patched: Step, repeats: int) -> None:
    expected = unpatched().float()
    difference = (patched() - expected).norm() / expected.norm()
    rounds = [(time_ms(unpatched, repeats), time_ms(patched, repeats)) for _ in range(ROUNDS)]
    torch_ms, our_ms = map(statistics.median, zip(*rounds, strict=True))
    times = f"unpatched {torch_ms:.3f} ms, patched {our_ms:.3f} ms, speed-up {torch_ms / our_ms:.3f}"
    print(f"{name}: {times}; the logits differ by {difference:.1e}")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--batch", type=int, default=1, help="sequences in the decode step")
    parser.add_argument("--tokens", type=int, default=2048, help="the length of the prompt")
    given = parser.parse_args()
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = Llama(given.layers, given.batch, given.tokens + 1)
        prompt, token = torch.randint(VOCABULARY, (1, given.tokens)), torch.randint(VOCABULARY, (given.batch, 1))

    unpatched = graphed(lambda: model(token, given.tokens))
    with ops.patch(model):
        patched = graphed(lambda: model(token, given.tokens))
    compare(f"decode step of {given.batch}, in a CUDA graph", unpatched, patched, repeats=5)

    def patched_prefill() -> torch.Tensor:
        with ops.patch(model):
            return model(prompt, 0)

    compare(f"prefill of {given.tokens}", lambda: model(prompt, 0), patched_prefill, repeats=1)
    print(torch.cuda.get_device_name(), f"{given.layers} layers", ops.stats())


if __name__ == "__main__":
    main()
