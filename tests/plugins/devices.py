"""Where kernels run: on the GPU if there is one, and else on the emulator."""

import shutil

import pytest

from plugins.gpu_runs import count_as_gpu_test, why_no_gpu
from tilewright.kernels.runtime import driver


@pytest.fixture(scope="session")
def _emulated_card():
    from emulator import EmulatedDevice

    if not shutil.which("g++"):
        pytest.skip("The emulator needs g++.")
    return EmulatedDevice()


@pytest.fixture
def emulator(_emulated_card, seed, monkeypatch):
    """The emulated card, GPU or none. The operators take CPU tensors to be on it."""
    from tilewright.operators import devices

    _emulated_card.reset(seed)
    monkeypatch.setattr(devices, "gpu_index", lambda device: 0 if device.type == "cpu" else None)
    monkeypatch.setattr(devices, "DISPATCH_KEY", "CPU")
    monkeypatch.setattr(devices, "describe", lambda index: _emulated_card.gpu)
    monkeypatch.setattr(devices, "open_device", lambda index: _emulated_card)
    monkeypatch.setattr(devices, "entry_points", lambda: _emulated_card.entry_points)
    monkeypatch.setattr(devices, "current_stream", lambda index: 0)
    return _emulated_card


@pytest.fixture
def card(request):
    """A `driver.Device`, or the emulator."""
    if why_no_gpu():
        return request.getfixturevalue("emulator")
    count_as_gpu_test(request.node)
    return driver.open_device(0)


@pytest.fixture
def device(card):
    """The torch device whose tensors are on `card`."""
    import torch

    return torch.device("cpu") if why_no_gpu() else torch.device("cuda", 0)
