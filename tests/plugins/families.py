"""A test that takes `family` runs on each. Where its `uses` mark names what a family lacks, it must be refused."""

import pytest
from features.matrix import LACKS

from tilewright.kernels import family as registry
from tilewright.kernels.config import FamilyName
from tilewright.kernels.errors import UnsupportedError


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "uses(*features): what the test needs of a family, from tests/features/matrix.py"
    )


@pytest.fixture(params=registry.GENERATED, ids=str)
def family(request):
    name = request.param
    if name is FamilyName.HOPPER and "card" in request.fixturenames:
        capability = request.getfixturevalue("card").gpu.capability
        if capability != 90:
            pytest.skip(f"The Hopper family needs sm_90, and this card is sm_{capability}.")
    used = [feature for mark in request.node.iter_markers("uses") for feature in mark.args]
    if reasons := [LACKS[name][feature] for feature in used if feature in LACKS[name]]:
        request.applymarker(pytest.mark.xfail(reason="; ".join(reasons), raises=UnsupportedError, strict=True))
    return registry.family(name)
