"""torch.profiler traces, streamed: a few numbers are kept for each matmul and kernel, and nothing for other events."""

import json
import re
from array import array
from collections.abc import Iterator
from functools import cached_property
from typing import IO, Any

import numpy as np

from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ArgumentError, UnsupportedError
from tilewright.tuner.workloads.aten import ATEN_PRODUCTS, aten_call
from tilewright.tuner.workloads.calls import Call, Tensor
from tilewright.tuner.workloads.formats.error_context import error_context
from tilewright.tuner.workloads.formats.majors import Caller, caller_of, with_majors
from tilewright.tuner.workloads.workload import MAX_PROBLEMS, Workload

TRACE_MARK = re.compile(r'"traceEvents"\s*:|"ph"\s*:\s*"[A-Za-z]"')
MAX_EVENT_BYTES = 128 << 20

_CHUNK_BYTES = 64 << 10
_NAMES = {f"aten::{name}" for name in ATEN_PRODUCTS}
_OPERATORS, _KERNELS = ("cpu_op", "Operator"), ("kernel", "Kernel")  # categories, as new and old torch spell them
# A trace gives a dtype argument as its number in c10::ScalarType.
_SCALAR_TYPES = {3: "int32", 5: "fp16", 6: "fp32", 7: "fp64", 15: "bf16", 23: "e5m2", 24: "e4m3"}
_UNSUPPORTED = -1  # in place of a call's index


def read_trace(file: IO[str], is_bare_list: bool) -> Workload:
    import ijson

    events = _Events()
    parser = ijson.items_coro(events, "item" if is_bare_list else "traceEvents.item", use_float=True)
    try:
        for chunk in _chunks(file, events):
            parser.send(chunk)
        parser.close()
    except ijson.JSONError as error:
        reason = str(error).splitlines()[0][:80]
        raise ArgumentError(f"Expected a whole JSON trace, but it is cut short or damaged ({reason}).") from None
    return events.workload()


def _chunks(file: IO[str], events: "_Events") -> Iterator[bytes]:
    """The parser scans an unfinished string again for each chunk, so chunks double until an event ends."""
    pending_bytes = 0
    while chunk := file.read(max(_CHUNK_BYTES, min(pending_bytes, MAX_EVENT_BYTES - pending_bytes))).encode():
        seen = events.seen
        yield chunk
        pending_bytes = pending_bytes + len(chunk) if events.seen == seen else 0
        if pending_bytes > MAX_EVENT_BYTES:
            raise ArgumentError(
                f"Expected events of at most {MAX_EVENT_BYTES >> 20} MiB, but event {seen + 1} is more."
            )


class _Events:
    def __init__(self) -> None:
        self.seen = 0
        self._workload = Workload()
        self._calls: dict[Call, int] = {}
        self._threads: dict[tuple[Any, Any], int] = {}
        self._matmuls = array("d")  # rows of thread, start, duration, external id and call
        self._callers = array("d")  # rows of thread, start, duration and Caller
        self._kernels = array("d")  # rows of external id and duration

    def send(self, event: Any) -> None:
        """Takes an event from the parser."""
        self.seen += 1
        try:
            self._add(event)
        except ArgumentError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ArgumentError(f"Expected a profiler's event, but event {self.seen} is damaged: {error!r}.") from None

    def _add(self, event: dict[str, Any]) -> None:
        category, args = event.get("cat"), event.get("args", {})
        if category in _KERNELS and "External id" in args:
            self._kernels.extend((args["External id"], event["dur"]))
        elif category in _OPERATORS and event["name"] in _NAMES:
            self._matmuls.extend(
                (*self._span(event), args.get("External id", np.nan), self._index(event["name"], args))
            )
        elif category in _OPERATORS and "Input Strides" not in args and (caller := caller_of(event["name"])):
            self._callers.extend((*self._span(event), caller))

    def _span(self, event: dict[str, Any]) -> tuple[int, float, float]:
        return self._threads.setdefault((event["pid"], event["tid"]), len(self._threads)), event["ts"], event["dur"]

    def _index(self, name: str, args: dict[str, Any]) -> int:
        try:
            index = self._calls.setdefault(_call(name, args), len(self._calls))
        except UnsupportedError as error:
            self._workload.leave_out(error)
            return _UNSUPPORTED
        if index == MAX_PROBLEMS:
            raise ArgumentError(f"Expected at most {MAX_PROBLEMS:,} different calls in a trace, but got more.")
        return index

    def workload(self) -> Workload:
        if not self._matmuls:
            raise ArgumentError(
                "Expected matmuls in the trace, but it has none. Record CPU activity, with record_shapes=True, "
                "outside CUDA graphs."
            )
        totals, calls = self._totals(), list(self._calls)
        found = with_majors([(calls[index], caller) for index, caller in totals], self._workload.note)
        for call, (count, total_us) in zip(found, totals.values(), strict=True):
            with error_context(f"the product of {call.a.shape} and {call.b.shape}"):
                self._workload.add_call(call, count, time_us=total_us / count or None)
        return self._workload

    def _totals(self) -> dict[tuple[int, Caller], tuple[int, float]]:
        """The count and the GPU time of the outermost products, by their call and their caller."""
        matmuls, callers = _by_start(self._matmuls, 5), _by_start(self._callers, 4)
        totals: dict[tuple[int, Caller], tuple[int, float]] = {}
        for thread in np.split(matmuls, np.flatnonzero(np.diff(matmuls[:, 0])) + 1):
            _, start_us, duration_us, external_id, call = thread.T
            outermost = _outermost(start_us, duration_us)
            # An inner product's time is the outer's.
            times_us = np.bincount(np.cumsum(outermost) - 1, self._kernel_us(external_id))
            inside = _enclosing(callers[callers[:, 0] == thread[0, 0]], (start_us + duration_us / 2)[outermost])
            for index, caller, time_us in zip(
                call[outermost].tolist(), inside.tolist(), times_us.tolist(), strict=True
            ):
                if index != _UNSUPPORTED:
                    count, total_us = totals.get(key := (int(index), Caller(caller)), (0, 0.0))
                    totals[key] = count + 1, total_us + time_us
        return dict(sorted(totals.items()))

    def _kernel_us(self, external_ids: np.ndarray) -> np.ndarray:
        """The GPU time that each of these events launched."""
        ids, elapsed_us = self._elapsed
        first, last = (np.searchsorted(ids, external_ids, side) for side in ("left", "right"))
        return elapsed_us[last] - elapsed_us[first]

    @cached_property
    def _elapsed(self) -> tuple[np.ndarray, np.ndarray]:
        """The kernels' external ids in order, and the running sum of their durations."""
        ids, durations_us = np.frombuffer(self._kernels).reshape(-1, 2).T
        order = ids.argsort()
        return ids[order], np.concatenate([[0], durations_us[order].cumsum()])


def _by_start(spans: array, width: int) -> np.ndarray:
    """Each thread's rows together, with an outer event before those inside it."""
    rows = np.frombuffer(spans).reshape(-1, width)
    return rows[np.lexsort((-rows[:, 2], rows[:, 1], rows[:, 0]))]


def _outermost(start_us: np.ndarray, duration_us: np.ndarray) -> np.ndarray:
    """Which of one thread's events, in order of their start, lie inside no other."""
    busy_until_us = np.concatenate([[-np.inf], np.maximum.accumulate(start_us + duration_us)[:-1]])
    return start_us + duration_us / 2 >= busy_until_us  # the middle, because the ends are rounded


def _enclosing(callers: np.ndarray, moments_us: np.ndarray) -> np.ndarray:
    """The Caller that one thread was in at each moment."""
    _, start_us, duration_us, caller = np.vstack([[0, -np.inf, 0, Caller.UNKNOWN], callers]).T
    latest = np.searchsorted(start_us, moments_us, "right") - 1
    return np.where(moments_us <= (start_us + duration_us)[latest], caller[latest], Caller.UNKNOWN).astype(int)


def _call(name: str, args: dict[str, Any]) -> Call:
    if (shapes := args.get("Input Dims", args.get("Input dims"))) is None:
        raise ArgumentError("Expected shapes in the trace, but it has none. Record it again with record_shapes=True.")
    strides = args.get("Input Strides") or [None] * len(shapes)
    values = args.get("Concrete Inputs") or [""] * len(shapes)
    arguments = [_argument(*each) for each in zip(args["Input type"], shapes, strides, values, strict=True)]
    return aten_call(name.removeprefix("aten::"), arguments, lambda code: _SCALAR_TYPES.get(int(code), f"type {code}"))


def _argument(kind: str, shape: list[Any], strides: list[Any] | None, value: str) -> Any:
    if kind == "TensorList":  # only scales come in lists, and the trace leaves out their dtype
        return [_argument(DType.FP32, *each, "") for each in zip(shape, strides or [None] * len(shape), strict=True)]
    if kind == "ScalarList":
        return json.loads(value) if value else None
    if kind in ("Scalar", "Int", "Double", "Bool", ""):
        return float({"True": "1", "False": "0"}.get(value, value)) if value else None
    return Tensor(kind, tuple(map(int, shape)), None if strides is None else tuple(map(int, strides)))
