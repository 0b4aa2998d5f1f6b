"""torch.profiler traces, streamed: a few numbers are kept for each matmul and kernel, and nothing for other events."""

import re
from array import array
from typing import IO, Any

import numpy as np

from tilewright.kernels.errors import ArgumentError
from tilewright.tuner.workloads.aten import ATEN_PRODUCTS, aten_call
from tilewright.tuner.workloads.calls import Call, Tensor, add_call
from tilewright.tuner.workloads.formats.located import located
from tilewright.tuner.workloads.workload import MAX_PROBLEMS, Workload

TRACE_MARK = re.compile(rb'"traceEvents"\s*:|"ph"\s*:\s*"[A-Za-z]"')

_NAMES = {f"aten::{name}" for name in ATEN_PRODUCTS}
# A trace gives a dtype argument as its number in c10::ScalarType.
_SCALAR_TYPES = {3: "int32", 5: "fp16", 6: "fp32", 7: "fp64", 15: "bf16", 23: "e5m2", 24: "e4m3"}


def read_trace(file: IO[bytes], is_bare_list: bool) -> Workload:
    import ijson

    events = _Events()
    try:
        for number, event in enumerate(
            ijson.items(file, "item" if is_bare_list else "traceEvents.item", use_float=True)
        ):
            try:
                events.add(event)
            except ArgumentError:
                raise
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise ArgumentError(
                    f"Expected a profiler's event, but event {number + 1} is damaged: {error!r}."
                ) from None
    except ijson.JSONError as error:
        reason = str(error).splitlines()[0][:80]
        raise ArgumentError(f"Expected a whole JSON trace, but it is cut short or damaged ({reason}).") from None
    return events.workload()


class _Events:
    def __init__(self) -> None:
        self.calls: dict[Call, int] = {}
        self.threads: dict[tuple[Any, Any], int] = {}
        self.matmuls = array("d")  # rows of thread, start, duration, external id and call
        self.kernels = array("d")  # rows of external id and duration

    def add(self, event: dict[str, Any]) -> None:
        category, args = event.get("cat"), event.get("args", {})
        if category == "kernel" and "External id" in args:
            self.kernels.extend((args["External id"], event["dur"]))
        elif category == "cpu_op" and event["name"] in _NAMES:
            call = self.calls.setdefault(_call(event["name"], args), len(self.calls))
            if call == MAX_PROBLEMS:
                raise ArgumentError(f"Expected at most {MAX_PROBLEMS:,} different calls in a trace, but got more.")
            thread = self.threads.setdefault((event["pid"], event["tid"]), len(self.threads))
            self.matmuls.extend((thread, event["ts"], event["dur"], args.get("External id", np.nan), call))

    def workload(self) -> Workload:
        if not self.calls:
            raise ArgumentError(
                "Expected matmuls in the trace, but it has none. Record CPU activity, with record_shapes=True, "
                "outside CUDA graphs."
            )
        thread, start_us, duration_us, external_id, call = np.frombuffer(self.matmuls).reshape(-1, 5).T
        order = np.lexsort((-duration_us, start_us, thread))
        outermost = np.concatenate(
            [
                _outermost(start_us[part], duration_us[part])
                for part in np.split(order, np.flatnonzero(np.diff(thread[order])) + 1)
            ]
        )
        owner = call[order][outermost].astype(int)[np.cumsum(outermost) - 1]  # an inner product's time is the outer's
        counts = np.bincount(owner[outermost], minlength=len(self.calls))
        totals_us = np.bincount(owner, self._kernel_us(external_id[order]), minlength=len(self.calls))
        workload = Workload()
        for each, count, total_us in zip(self.calls, counts.tolist(), totals_us.tolist(), strict=True):
            if count:
                with located(f"the product of {each.a.shape} and {each.b.shape}"):
                    add_call(workload, each, count, time_us=total_us / count or None)
        return workload

    def _kernel_us(self, external_ids: np.ndarray) -> np.ndarray:
        """The GPU time that each of these events launched."""
        ids, durations_us = np.frombuffer(self.kernels).reshape(-1, 2).T
        order = ids.argsort()
        elapsed_us = np.concatenate([[0], durations_us[order].cumsum()])
        first, last = (np.searchsorted(ids[order], external_ids, side) for side in ("left", "right"))
        return elapsed_us[last] - elapsed_us[first]


def _outermost(start_us: np.ndarray, duration_us: np.ndarray) -> np.ndarray:
    """Which of one thread's events, in order of their start, lie inside no other."""
    busy_until_us = np.concatenate([[-np.inf], np.maximum.accumulate(start_us + duration_us)[:-1]])
    return start_us + duration_us / 2 >= busy_until_us  # the middle, because the ends are rounded


def _call(name: str, args: dict[str, Any]) -> Call:
    if "Input Dims" not in args:
        raise ArgumentError("Expected shapes in the trace, but it has none. Record it again with record_shapes=True.")
    shapes = args["Input Dims"]
    strides = args.get("Input Strides") or [None] * len(shapes)
    values = args.get("Concrete Inputs") or [""] * len(shapes)
    arguments = [_argument(*each) for each in zip(args["Input type"], shapes, strides, values, strict=True)]
    return aten_call(name.removeprefix("aten::"), arguments, lambda code: _SCALAR_TYPES.get(int(code), f"type {code}"))


def _argument(kind: str, shape: list[int], strides: list[int] | None, value: str) -> Tensor | float | None:
    if kind in ("Scalar", ""):
        return float({"True": "1", "False": "0"}.get(value, value)) if value else None
    return Tensor(kind, tuple(map(int, shape)), None if strides is None else tuple(map(int, strides)))
