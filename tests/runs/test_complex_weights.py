"""A complex weight keeps both of its parts through every strategy and compression."""

import pytest

from fedq_common.strategies import BUILT_IN
from support.jobs import PulledJob

pytestmark = pytest.mark.usefixtures("with_workers")


async def moved(folder, pulls, **tables):
    job = PulledJob(folder, pulls, **tables)
    del job.tables["model"]
    await job.change(model={"factory": "support.faulty:ComplexPulled"}).run()
    return job.weights["weight"].item()


@pytest.mark.parametrize("name", BUILT_IN)
async def test_a_strategy_moves_it_toward_the_pull(tmp_path, name):
    settings = {"fed_buff": {"buffer_size": 3}, "fed_prox": {"mu": 0.1}}.get(name, {})

    weight = await moved(tmp_path, [[3, -4]] * 3, strategy={"name": name} | settings)

    assert weight / abs(weight) == pytest.approx(0.6 - 0.8j)


@pytest.mark.parametrize("name", ["median", "trimmed_mean"])
async def test_each_part_has_its_own_median(tmp_path, name):
    assert await moved(tmp_path, [[1, 9], [2, -7], [50, 3]], strategy={"name": name}) == 2 + 3j


@pytest.mark.parametrize(("dtype", "expected"), [("bf16", 100 + 3.25j), ("int8", 100 + 3j)])
async def test_compression_rounds_both_parts(tmp_path, dtype, expected):
    assert await moved(tmp_path, [[100.1, 3.251]], compression={"dtype": dtype}) == expected
