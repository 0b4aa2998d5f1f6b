"""Host time of the first lookup in a large store, with torch loaded as it is in a real first call."""

import pytest
import torch  # noqa: F401  (its objects make each garbage collection slow)

from tilewright.kernels.gpu import H100
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.problem import Problem
from tilewright.results import Key, Record, Store


@pytest.mark.benchmark(group="the first lookup among 100,000 records")
@pytest.mark.parametrize(("ms", "weights"), [(100_000, 1), (1, 100_000)], ids=["one weight", "many weights"])
def test_the_first_lookup(benchmark, tmp_path, ms, weights):
    line = Record(Key(H100.name, Problem.of(16, 4096, 1024)), PortableConfig(), 7.0, 9.0).to_line()
    template = line.replace('"m":16,"n":4096', '"m":%d,"n":%d').replace(":7.0,", ":%d,") + "\n"
    shapes = [(m, 8 * weight) for m in range(1, ms + 1) for weight in range(1, weights + 1)]
    path, key = tmp_path / "store.jsonl", Key(H100.name, Problem.of(*shapes[77_776], 1024))
    path.write_text("".join(template % (*shape, place) for place, shape in enumerate(shapes, 1)))
    found = benchmark.pedantic(lambda: Store(path).find(key, H100), rounds=2)
    path.unlink()
    assert found.time_us == 77_777
