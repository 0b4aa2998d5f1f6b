from functools import partial

import pytest
import torch
from calling import draw as draw_on
from filelock import FileLock
from harness import CUBINS

import tilewright.operators as ops
from tilewright.kernels.runtime import driver
from tilewright.operators import devices, override
from tilewright.operators.native import build
from tilewright.operators.native.library import Library
from tilewright.results.home import Home

torch.set_num_threads(1)  # on tensors this small, more threads only spin


@pytest.fixture
def kernels_only(device, home):
    """No call may fall back to torch. Tests share their cubins, since a compile takes a second."""
    CUBINS.folder.mkdir(parents=True, exist_ok=True)
    (home / "cubins").symlink_to(CUBINS.folder)
    ops.GlobalOptions().fallback = False


@pytest.fixture(params=[True, False], ids=["fast", "checked"])
def both_launches(request, kernels_only):
    ops.GlobalOptions().fast_launch = request.param


@pytest.fixture(scope="session")
def native_library():
    home = Home.at(CUBINS.folder.parent)
    with FileLock(CUBINS.folder.with_name("native.lock")):
        return Library(build.load(home))


@pytest.fixture
def native(native_library, monkeypatch):
    """`enable` finds its native launch cache built."""
    monkeypatch.setattr(override._loader, "_library", native_library)


@pytest.fixture
def draw(device):
    return partial(draw_on, device=device)


@pytest.fixture
def x(draw):
    return draw(24, 64)


@pytest.fixture
def weight(draw):
    return draw(48, 64)


@pytest.fixture
def fresh_card(card, device, monkeypatch):
    """As in a new process: no kernel is loaded yet, and loading one needs its cubin."""
    if device.type == "cuda":
        card = driver.Device(device.index)
        monkeypatch.setattr(devices, "open_device", lambda index: card)
    else:
        card.compiles = True
    return card


@pytest.fixture
def grids(card, monkeypatch):
    """The kernel and the grid of each launch that is prepared."""
    seen, launcher = [], card.launcher

    def recording(kernel, grid, *rest):
        seen.append((kernel, grid))
        return launcher(kernel, grid, *rest)

    monkeypatch.setattr(card, "launcher", recording)
    return seen
