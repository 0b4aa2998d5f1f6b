"""`enable`: our dispatch as the GPU kernel of torch's own products, below autograd, autocast and every mode."""

import math
import threading
import time
import warnings
from typing import Any, Self

import torch

from tilewright.operators import aten, devices, settings
from tilewright.operators.aten_kernel import make_kernel, takes_lists
from tilewright.operators.native.loader import Loader
from tilewright.operators.torch_internals import has_kernel, is_in_backward, unregister

ALONE_S = 2.0  # a thread that has been the only one to multiply for this long is taken to be alone


class _Override:
    """A kernel in Python for each operator, and the native launch cache above it once that has been built."""

    def __init__(self) -> None:
        key, self._native = devices.DISPATCH_KEY, _loader.library(settings.current())
        self._key, self._library = key, torch.library.Library("aten", "IMPL")
        self._caller, self._shared_at = 0, -math.inf  # the latest thread to multiply, and when it took over
        packets = {getattr(torch.ops.aten, name): overloads for name, overloads in aten.OVERLOADS.items()}
        listed = [getattr(packet, overload) for packet, overloads in packets.items() for overload in overloads]
        self._operators = [operator for operator in listed if has_kernel(operator, key)]  # a CPU build has none
        if self._native:
            self._native.note_torchs_kernels([each for each in self._operators if not takes_lists(each)], key)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator in self._operators:
                kernel = make_kernel(operator, key, self._native, None if self._native else self._adopt_native)
                self._library.impl(operator, kernel, key, with_keyset=True, allow_override=True)
        if self._native:
            self._native.register()

    def undo(self) -> None:
        # torch would free these kernels, though a call may still be inside one.
        _retired[:] = [torch.library.get_kernel(operator, self._key) for operator in self._operators]
        if self._native:
            self._native.unregister()
        unregister(self._library)

    def _adopt_native(self) -> None:
        """torch's tables have no lock, so they are changed only if no other thread multiplies."""
        if is_in_backward():
            return
        if (caller := threading.get_ident()) != self._caller:
            self._caller, self._shared_at = caller, time.monotonic() if self._caller else -math.inf
        if _loader.is_ready() and time.monotonic() - self._shared_at > ALONE_S:
            with _changing:
                if _overrides == [self]:
                    _overrides.pop().undo()
                    _overrides.append(_Override())


_switches: set["Switch"] = set()  # those not yet undone
_overrides: list[_Override] = []  # one, while there is a switch
_retired: list[Any] = []
_changing = threading.Lock()
_loader = Loader()


class Switch:
    """What `enable` returns. torch has its kernels back once every switch is undone, as leaving a `with` block does."""

    def undo(self) -> None:
        with _changing:
            _switches.discard(self)
            if _overrides and not _switches:
                _overrides.pop().undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<Tilewright {'enabled' if self in _switches else 'undone'}>"


def enable() -> Switch:
    """Gives each of the process's matrix products on a GPU to dispatch, which runs our kernel or torch's own."""
    with _changing:
        if not _overrides:
            _overrides.append(_Override())
        _switches.add(switch := Switch())
    return switch
