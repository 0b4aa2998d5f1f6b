"""Random calls against torch in fp64. NaNs surround every operand, and what surrounds `out` must stay.

A kind of call fixes what a kernel's source depends on, and its cases draw the rest, so that they share a few kernels.
"""

import os
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import count

import pytest
import torch
from calling import ACTIVATIONS, assert_right, draw, on_our_kernels
from harness import CUBINS, Guarded

import tilewright.operators as ops
from tilewright.kernels.family import family

KINDS = 32
DTYPES = [*[torch.bfloat16, torch.float16] * 2, torch.float32, torch.float64, torch.float8_e4m3fn, torch.int8]
ALIGNED_LAYOUTS, LAYOUTS = ["rows", "columns"], ["rows", "columns", "odd rows", "odd columns", "scattered"]


@dataclass
class Kind:
    dtype: torch.dtype
    out_dtype: torch.dtype
    layouts: dict[str, str]
    terms: set[str]
    activation: str | None

    @classmethod
    def numbered(cls, number):
        rng, dtype = random.Random(number), DTYPES[number % len(DTYPES)]
        layouts = {name: rng.choice(ALIGNED_LAYOUTS + LAYOUTS) for name in ("a", "b", "c")}
        layouts["out"] = rng.choice(["rows", "rows", *LAYOUTS])
        terms = {term for term in ("alpha", "beta", "bias", "c", "in place") if rng.random() < 0.4}
        narrow = dtype if dtype.itemsize > 1 else torch.bfloat16
        out_dtype = rng.choice([narrow, narrow, torch.promote_types(narrow, torch.float32)])
        return cls(dtype, out_dtype, layouts, terms, rng.choice([None] * 4 + [*ACTIVATIONS]))


class Case:
    def __init__(self, kind, rng, device):
        self.kind, self.rng, self.device = kind, rng, device
        m, n, k = self.extent(), self.extent(), self.extent()
        if kind.layouts["out"] == "rows" and rng.random() < 0.9:
            n += -n % 8
        batch = [rng.randint(1, 3) for _ in range(rng.choice([0, 0, 1, 2]))]
        a_batch, b_batch = self.broadcast(batch), self.broadcast(batch)
        shape = (*torch.broadcast_shapes(a_batch, b_batch), m, n)
        self.a, self.b = (self.operand(*it).tensor for it in [("a", (*a_batch, m, k)), ("b", (*b_batch, k, n))])
        self.out = self.operand("out", shape)
        self.terms = {name: rng.choice([-1.5, 0.25, 2]) for name in ("alpha", "beta") if name in kind.terms}
        if "bias" in kind.terms:
            self.terms["bias"] = draw(n, device=device, dtype=kind.out_dtype)
        if "c" in kind.terms:
            self.terms["c"] = (self.out if "in place" in kind.terms else self.operand("c", shape)).tensor
        self.arguments = {**self.terms, "activation": kind.activation, "out": self.out.tensor}

    def extent(self):
        largest = 600 if self.device.type == "cuda" else 80
        edge = 2 ** self.rng.randrange(1, largest.bit_length()) + self.rng.choice([-1, 0, 0, 1])
        return self.rng.choice([edge, self.rng.randint(1, largest)])

    def broadcast(self, batch):
        return tuple(self.rng.choice([extent, extent, 1]) for extent in batch[self.rng.choice([0, 0, 1]) :])

    def operand(self, name, shape):
        layout, dtype = self.kind.layouts[name], self.kind.dtype if name in ("a", "b") else self.kind.out_dtype
        vector = 16 // dtype.itemsize if layout in ALIGNED_LAYOUTS else 1
        axes = list(reversed(range(len(shape))))  # from the innermost
        if layout.endswith("columns"):
            axes[:2] = axes[1::-1]
        axes[2:] = self.rng.sample(axes[2:], len(axes[2:]))
        strides, reach = [0] * len(shape), self.rng.randint(2, 3) if layout == "scattered" else 1
        for axis in axes:
            strides[axis] = reach
            reach *= shape[axis]
            reach += -reach % vector + vector * self.rng.choice([0, 0, 1, 3])
        guarded = Guarded(dtype, shape, strides, layout not in ALIGNED_LAYOUTS, self.device)
        guarded.tensor.copy_(draw(*shape, device=self.device, dtype=dtype))
        return guarded

    def check(self):
        terms = {name: term.double() if torch.is_tensor(term) else term for name, term in self.terms.items()}
        exact = terms.get("alpha", 1) * (self.a.double() @ self.b.double())
        exact = exact + terms.get("beta", 1) * terms.get("c", 0) + terms.get("bias", 0)
        exact = ACTIVATIONS[self.kind.activation](exact) if self.kind.activation else exact
        if self.terms.get("c") is not self.out.tensor:
            self.out.tensor.fill_(torch.nan)
        with on_our_kernels(calls=1):
            assert_right(ops.gemm(self.a, self.b, **self.arguments), exact, self.kind.out_dtype)
        assert self.out.erase(), "It wrote outside its output."

    def __str__(self):
        tensors = {"a": self.a, "b": self.b, "out": self.out.tensor}
        views = ", ".join(f"{name} {tuple(it.shape)}:{it.stride()}" for name, it in tensors.items())
        return f"{self.kind}; {views}; {ops.explain(self.a, self.b, **self.arguments)}"


def cases_on_few_kernels(kind, device, wanted, most_kernels):
    """Draws until the commonest kernels serve enough cases, and gives those with their choices."""
    by_kernel = defaultdict(list)
    for seed in count():
        case = Case(kind, random.Random(f"{kind.layouts} {seed}"), device)
        choice = ops.explain(case.a, case.b, **case.arguments)
        by_kernel[choice.config, replace(choice.problem, m=1, n=1, k=1, batch=1)].append((case, choice))
        commonest = sorted(by_kernel.values(), key=len)[-most_kernels:]
        if sum(map(len, commonest)) >= wanted:
            return [pair for pairs in commonest for pair in pairs]


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("number", range(KINDS))
def test_random_calls(level, card, device, number):
    """2,048 cases on a GPU, or at L2."""
    on_gpu = device.type == "cuda"
    if not on_gpu and number >= level.pick(len(DTYPES), KINDS, KINDS):
        pytest.skip("The emulator takes this kind from L1 on.")
    wanted, most_kernels = (64, level.pick(3, 6, 64)) if on_gpu else level.pick((4, 1), (12, 2), (64, 4))
    cases = cases_on_few_kernels(Kind.numbered(number), device, wanted, most_kernels)
    if on_gpu and "PYTEST_XDIST_WORKER" not in os.environ:  # whose workers already keep every core compiling
        CUBINS.build(it for _, c in cases for it in family(c.family).kernels(c.config, c.problem, card.gpu))
    for place, (case, _) in enumerate(cases):
        try:
            with ops.options(fast_launch=place % 2 == 0):
                case.check()
        except Exception as error:
            error.add_note(str(case))
            raise
