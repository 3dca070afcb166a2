"""A layout changes the speed and the memory, never the result. These run under mpirun."""

import functools

import layouts
import pytest
from layouts import MODES, PAIRS, assert_same_metrics, layout


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return layouts.ragged_documents(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def alone(braid, data, tmp_path_factory):
    """The folder and the metrics of one process's run with these flags."""

    @functools.cache
    def run(*more):
        folder = tmp_path_factory.mktemp("alone") / "run"
        return folder, layouts.train(braid, folder, layout("one"), data, *more)

    return run


@pytest.mark.parametrize("name", MODES)
def test_each_mode_gives_the_numbers_of_one_process(braid, device, alone, data, tmp_path, name):
    more = ("--device", device, "--fp32")
    assert_same_metrics(layouts.train(braid, tmp_path, layout(name), data, *more), alone(*more)[1])


@pytest.mark.parametrize("name", [*PAIRS, "sequence+interleaved+chunkwise+expert", "fsdp+sequence+pipeline+expert"])
def test_modes_combine(braid, alone, data, tmp_path, name):
    more = ("--device", "cpu", "--fp32")
    assert_same_metrics(layouts.train(braid, tmp_path, layout(name), data, *more), alone(*more)[1])
