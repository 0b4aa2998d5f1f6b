"""A wheel, built and installed away from the checkout and with no network, is the whole product."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("layouts", "kernels", "results", "operators", "tuner")


def files_of_packages(folder):
    paths = (path for package in PACKAGES for path in (folder / package).rglob("*"))
    return {path.relative_to(folder) for path in paths if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that the build leaves nothing in the checkout and takes nothing from an earlier one."""
    folder = tmp_path_factory.mktemp("source")
    for name in (*PACKAGES, "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if name in PACKAGES else shutil.copy)(ROOT / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", folder, source], check=True)
    return folder


@pytest.fixture
def run(site, tmp_path):
    def run(*arguments):
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        environment["PYTHONPATH"] = os.pathsep.join([str(site), *environment.get("PYTHONPATH", "").split(os.pathsep)])
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_it_holds_every_source_and_data_file_and_nothing_else(source, site):
    expected = {path for path in files_of_packages(source) if path.suffix != ".pyc"}
    assert Path("kernels/common/epilogue/math.cuh") in expected
    assert files_of_packages(site / "tilewright") == expected
    assert {path.name for path in (site / "tilewright").iterdir()} == set(PACKAGES)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "tilewright"}
    assert list(site.glob("tilewright-*.dist-info/**/LICENSE"))


def test_the_installed_copy_is_the_one_that_runs(site, run):
    printed = run("-c", "from tilewright.kernels.common.epilogue import cuda; print(cuda.__file__)")
    assert Path(printed.strip()).is_relative_to(site)


def test_the_command_reads_a_built_in_suite(site, run):
    assert "4096,4096,4096,bf16" in run(site / "bin/tilewright", "shapes", "dense", "--format", "csv")
