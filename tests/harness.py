"""Runs one config on one problem, on a real card or the emulator, and compares its result with fp64.

Operands are small multiples of a power of two, so every sum is exact in any order and a plain product must match to
the bit: a dropped or repeated term cannot hide in a tolerance. Padding and guard bands hold NaNs.
"""

import math
import random
import re
from dataclasses import replace

import torch
from emulator import EmulatedDevice
from emulator.build import BUILD_FOLDER, kernel_library
from quantised import draw_packed

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import IDENTITY
from tilewright.kernels.errors import CompileError, UnsupportedError
from tilewright.kernels.hopper.parts import select
from tilewright.kernels.operands import (
    b_owners,
    b_slots,
    gather_slot,
    operands,
    out_slots,
    stored_slots,
    typical_placement,
)
from tilewright.kernels.plan import Address, Launch, Plan
from tilewright.kernels.problem import Grouping, Precision
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.kernels.runtime.executable import Executable, bind

CUBINS = CubinCache(BUILD_FOLDER / "cubins")  # shared by all tests, and kept between runs
GUARD_BYTES = 4096
POISON = 0xFF  # a NaN in every floating-point type

# The largest whole numbers in A and in B: wide enough to show a sum kept in too narrow a type.
_RANGES = {DType.FP32: (4095, 3), DType.FP64: (2**26, 255), DType.INT8: (127, 127)}
_FP8_RANGES, _HALF_RANGES = (2, 2), (15, 15)


def sample(family, problem, gpu, count, seed=0, where=None):
    """Seeded configs, picked so that each shows as many knob values as it can that those before it lacked."""
    if reason := family.why_unsupported(problem, gpu):
        raise UnsupportedError(reason)
    configs = list(filter(where, family.configs(problem, gpu)))
    if not configs:
        raise UnsupportedError(f"The {family.name} family has no such config.")
    pool = random.Random(f"{seed} {problem}").sample(configs, min(len(configs), max(count, 500)))
    chosen, seen = [], set()
    while pool and len(chosen) < count:
        config = max(pool, key=lambda config: len(config.knobs().items() - seen))
        seen = seen | config.knobs().items() if config.knobs().items() - seen else set(config.knobs().items())
        pool.remove(config)
        chosen.append(config)
    return chosen


def compiled_sample(family, problem, gpu, count, **options):
    """A sample with real cubins. Only ptxas can tell that a legal config spills, so a few may be passed over."""
    chosen, flaws = [], []
    for config in sample(family, problem, gpu, count + 2 + count // 4, **options):
        try:
            for kernel in family.kernels(config, problem, gpu):
                CUBINS.get(kernel)
        except CompileError as error:
            if "was rejected" not in str(error):
                raise
            flaws.append(f"`{config}`: {error}")
            continue
        _assert_registers_suffice(family.kernels(config, problem, gpu)[0])
        chosen.append(config)
        if len(chosen) == count:
            break
    assert len(flaws) <= 2 + count // 4 and chosen, flaws
    return chosen


def _assert_registers_suffice(kernel):
    """ptxas objects neither to arrays in local memory, which are slow, nor to a `setmaxnreg` that waits for ever."""
    report = CUBINS.get(kernel).report
    assert re.findall(r"(\d+) bytes stack frame", report) == ["0"], report
    counts = dict(re.findall(r"(PRODUCER|CONSUMER)_REGISTERS = (\d+);", kernel.source))
    if int(counts.get("CONSUMER", 0)):
        warpgroups, at_launch = kernel.threads // 128, int(re.search(r"Used (\d+) registers", report)[1])
        assert int(counts["PRODUCER"]) + (warpgroups - 1) * int(counts["CONSUMER"]) <= warpgroups * at_launch
        assert int(counts["PRODUCER"]) <= at_launch <= int(counts["CONSUMER"])


def launch(card, kernel, *arguments, grid=1):
    """Runs a kernel of a test's own. Its parameters are tensors, which become pointers, and fields of a plan."""
    tensors = {f"tensor{place}": it for place, it in enumerate(arguments) if isinstance(it, torch.Tensor)}
    fields = [Address(f"tensor{place}") if f"tensor{place}" in tensors else it for place, it in enumerate(arguments)]
    card.load(kernel, CUBINS)
    executable = Executable(Plan((Launch(kernel, grid, tuple(fields)),)), list(tensors), card, pdl=False)
    addresses = [tensor.data_ptr() for tensor in tensors.values()]
    _execute(card, executable, addresses, [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors.values()])


def _execute(card, executable, values, allocations):
    if isinstance(card, EmulatedDevice):
        with card.confined_to(allocations):
            executable(0, *values)
    else:
        executable(torch.cuda.current_stream().cuda_stream, *values)
        torch.cuda.synchronize()


def mutate(emulator, monkeypatch, sound, broken):
    """Until the test ends, the emulator runs every kernel with this piece of its source replaced."""

    def library(kernel, capability):
        assert sound in kernel.source or kernel.name == "tilewright_split_fp32"
        return kernel_library(replace(kernel, source=kernel.source.replace(sound, broken)), capability)

    monkeypatch.setattr("emulator.device.kernel_library", library)
    monkeypatch.setattr(emulator, "_libraries", {})


def check(config, problem, card, **options):
    return Case(problem, card).check(config, **options)


class Guarded:
    """A tensor with any strides, in memory that is otherwise poison."""

    def __init__(self, dtype, shape, strides, misaligned, device):
        last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        self.bytes = (last + 1) * dtype.itemsize if all(shape) else 0
        start = GUARD_BYTES + dtype.itemsize * misaligned
        memory = torch.full((start + self.bytes + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=device)
        self.memory = memory[-memory.data_ptr() % 256 :][: (start + self.bytes + GUARD_BYTES) // 8 * 8]
        self.address = self.memory.data_ptr() + start
        self._view = (shape, strides, (self.memory.storage_offset() + start) // dtype.itemsize)
        self.tensor = self.memory.view(dtype).as_strided(*self._view)

    def erase(self):
        """Poisons the elements, and returns whether everything around them still is."""
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[self.tensor.element_size()]
        self.memory.view(integers).as_strided(*self._view).fill_(-1)
        return bool((self.memory == POISON).all())


class Case:
    """Operands for a problem. `strides` replaces those of some slots, and `ends` are the groups' cumulative ends.

    `in_place` names an input of the epilogue that is the very memory of the output.
    """

    def __init__(self, problem, card, strides=None, ends=None, in_place=None, seed=0):
        self.problem, self.card, self._in_place = problem, card, in_place
        self.placement = {**typical_placement(problem), **(strides or {})}
        if in_place:
            self.placement[in_place] = self.placement["out"]
        self._device = "cpu" if isinstance(card, EmulatedDevice) else "cuda"
        self._generator = torch.Generator().manual_seed(seed)
        self._ends = ends or self._draw_ends(random.Random(seed))
        self._out_slots = out_slots(problem)
        self._guarded = {}
        self.values = {}  # by slot: a number, or an fp64 tensor on the CPU
        for slot, operand in operands(problem).items():
            if operand:
                self._allocate(slot, operand)
            else:
                self.values[slot] = 0.75 + 0.125 * len(self.values)
        self.expected = self._reference()

    def scale(self, factors):
        """Multiplies some operands by powers of two that leave the products as they are."""
        for slot, factor in factors.items():
            self._guarded[slot].tensor.mul_(factor)

    def keep(self, places):
        """Zeroes some operands except at these places. A batch that shares a matrix has the places of its first."""
        for slot, kept in places.items():
            tensor = self._guarded[slot].tensor
            stored = tensor if tensor.stride(0) else tensor[:1]
            stored.mul_(kept[: len(stored)].to(self._device))
            self.values[slot] = tensor.cpu().double()
        self.expected = self._reference()

    def check(self, config, **options):
        outputs = self.run(config, **options)
        for slot, found, expected in zip(self._out_slots, outputs, self.expected, strict=True):
            wrong = ~self._matches(found, expected)
            assert not wrong.any(), f"`{config}` on {self.problem}: {slot} {self._describe(wrong, found, expected)}"
        return outputs

    def run(self, config, **options):
        """The outputs, on the CPU. `options` go to `bind`."""
        executable = bind(config, self.problem, self.placement, self.card, CUBINS, **options)
        garbage = torch.randint(256, (executable.workspace_bytes,), dtype=torch.uint8, generator=self._generator)
        workspace = Guarded(torch.uint8, garbage.shape, (1,), False, self._device)
        workspace.tensor.copy_(garbage)
        for slot in self._out_slots:
            self._guarded[slot].memory.fill_(POISON)
        if self._in_place:
            self._guarded["out"].tensor.copy_(self._guarded[self._in_place].tensor)
        inputs = {slot: held.memory.clone() for slot, held in self._guarded.items() if slot not in self._out_slots}

        self._launch(executable, workspace)

        outputs = [self._guarded[slot].tensor.to("cpu", copy=True) for slot in self._out_slots]
        spoilt = [slot for slot, before in inputs.items() if not torch.equal(before, self._guarded[slot].memory)]
        spoilt += [f"the memory around {slot}" for slot in self._out_slots if not self._guarded[slot].erase()]
        spoilt += [] if workspace.erase() else ["the memory around the workspace"]
        assert not spoilt, f"`{config}` on {self.problem} wrote to {', '.join(spoilt)}."
        return outputs

    def _launch(self, executable, workspace):
        slots = ["out" if slot == self._in_place else slot for slot in operands(self.problem)]
        values = [self._guarded[slot].address if slot in self._guarded else self.values[slot] for slot in slots]
        values += [workspace.address] * (executable.workspace_bytes > 0)
        _execute(self.card, executable, values, [(it.address, it.bytes) for it in [*self._guarded.values(), workspace]])

    def _allocate(self, slot, operand):
        p = self.problem
        aligned = (
            {"a": p.a_aligned} | dict.fromkeys(b_slots(p), p.b_aligned) | dict.fromkeys(stored_slots(p), p.out_aligned)
        )
        dtype, strides = getattr(torch, operand.dtype.torch_name), self.placement[slot]
        held = self._guarded[slot] = Guarded(dtype, operand.shape, strides, not aligned.get(slot, True), self._device)
        if slot not in self._out_slots:
            stored = [
                extent if stride else min(extent, 1) for extent, stride in zip(operand.shape, strides, strict=True)
            ]
            held.tensor.as_strided(stored, strides).copy_(self._draw(slot, stored).to(dtype))
            self.values[slot] = held.tensor.cpu().double()

    def _draw(self, slot, shape):
        p = self.problem
        if slot == "offsets":
            return torch.tensor(self._ends)
        if slot == gather_slot(p):  # a few name no line
            return torch.randint(-1, shape[-1] + 1, shape, generator=self._generator)
        if slot in b_slots(p) and p.weight_format:
            return draw_packed(b_owners(p)[slot], shape[0], self._generator)
        if slot != "a" and slot not in b_slots(p):  # scales and an epilogue's inputs: safe to divide by
            return torch.randint(4, 21, shape, generator=self._generator) / 8
        a_range, b_range = _FP8_RANGES if p.dtype.is_fp8 else _RANGES.get(p.dtype, _HALF_RANGES)
        if p.precision is Precision.TF32:
            a_range, b_range = _HALF_RANGES
        largest = a_range if slot == "a" else b_range
        whole = torch.randint(-largest, largest + 1, shape, generator=self._generator).double()
        # Sums come out near 1, where activations bend. FP8 has too few exponents to go all the way.
        shift = round(math.log2(largest / 2 * max(p.k, 1) ** 0.25))
        return whole if p.dtype is DType.INT8 else whole / 2 ** (min(shift, 4) if p.dtype.is_fp8 else shift)

    def _draw_ends(self, rng):
        total = self.problem.m if self.problem.grouping is Grouping.M else self.problem.k
        return [*sorted(rng.randint(0, total) for _ in range(self.problem.batch - 1)), total]

    def _reference(self):
        tensors = select(self.problem).reference(self.problem, self.values)
        return [tensors[slot] for slot in self._out_slots]

    def _matches(self, found, expected):
        """Rounding keeps order, so the rounded ends of an interval hold every rounded value within it."""
        p, size = self.problem, expected.abs().nan_to_num(0, 0, 0)
        share = 0 if p.epilogue == IDENTITY else 2**-44 if p.dtype is DType.FP64 else 2**-18
        slack = share * (size + size.mean())
        low, high = (self._rounded(end, found.dtype) for end in (expected - slack, expected + slack))
        within = (low <= found.double()) & (found.double() <= high)
        return within | expected.isnan()  # the epilogue has no value there, or the row is in no group

    def _rounded(self, values, dtype):
        if dtype.is_floating_point and dtype.itemsize == 1:
            values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return values.to(dtype).double()

    def _describe(self, wrong, found, expected):
        places, found = wrong.nonzero(), found.double()
        first = tuple(places[0].tolist())
        return (
            f"is wrong in {len(places)} of {wrong.numel()} elements ({int(found[wrong].isnan().sum())} of them NaN),"
            f" within (batch, row, column) {places.amin(0).tolist()} to {places.amax(0).tolist()}."
            f" Expected {float(expected[first])} at {first}, but got {float(found[first])}."
            + "".join(f" The emulator saw that {seen}." for seen in getattr(self.card, "suspicions", [])[-1:])
        )
