"""`tuner.record()`: the matmuls of a real run, torch's and ours."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from tilewright.kernels.errors import ArgumentError, UnsupportedError
from tilewright.kernels.problem import ALIGNMENT_BYTES, Problem
from tilewright.operators import counters
from tilewright.operators.tensors import uses_tf32
from tilewright.operators.torch_internals import TorchDispatchMode, all_arguments, decomposed
from tilewright.tuner.workloads.aten import ATEN_PRODUCTS, aten_call
from tilewright.tuner.workloads.calls import Tensor
from tilewright.tuner.workloads.entry import Entry
from tilewright.tuner.workloads.workload import Workload

# Autograd splits these into products before a mode sees them, but not under `inference_mode`.
_WRAPPERS = {"linear", "matmul", "linalg_matmul", "einsum", "tensordot", "inner", "linalg_multi_dot"}


@contextmanager
def record() -> Iterator[Workload]:
    """Yields a workload that fills with every matmul inside the block, in backward passes too.

    The tensors may be on any device, `meta` included. `workload.save(path)` writes a file for the commands.
    """
    from tilewright.operators.compiler.inductor import showing_every_call  # the commands do without Inductor

    recorder = _Recorder()
    with showing_every_call(), counters.observing(recorder.see_ours), recorder:
        yield recorder.workload


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would give up on a function for good, and our back end's fused products would not be seen."""
        return True

    def __init__(self) -> None:
        super().__init__()
        self.workload = Workload()
        self._lock = threading.Lock()  # each GPU has a thread of its own for backward passes

    def see_ours(self, problem: Problem) -> None:
        with self._recording():
            self.workload.add(Entry(problem))

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__ if func.namespace == "aten" else ""
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        if any(each.is_nested or each.layout is not torch.strided for each in tensors):
            return func(*args, **kwargs)
        if (name in ATEN_PRODUCTS or name in _WRAPPERS) and any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a subclass such as DTensor unwraps first, and its local product comes back here
        if name in _WRAPPERS and func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return decomposed(func, *args, **kwargs)
        result = func(*args, **kwargs)
        if name in ATEN_PRODUCTS:
            with self._recording():
                call = aten_call(name, [_described(each) for each in all_arguments(func, args, kwargs)])
                self.workload.add_call(replace(call, tf32=uses_tf32()))
        return result

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """A workload's limits must not end the user's run."""
        with self._lock:
            try:
                yield
            except (ArgumentError, UnsupportedError) as error:
                self.workload.leave_out(error)


def _described(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        misalignment = argument.storage_offset() * argument.itemsize % ALIGNMENT_BYTES
        return Tensor(str(argument.dtype), tuple(argument.shape), argument.stride(), int(misalignment))
    return [_described(each) for each in argument] if isinstance(argument, list | tuple) else argument
