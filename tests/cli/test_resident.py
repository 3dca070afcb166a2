"""The process behind `pytest --resident` must answer as the program does, or the sanitisers watch other work."""

import contextlib
import copy

import models
import pytest
from files import write_documents
from resident import Residents


@pytest.fixture
def both(braid):
    fresh, resident = copy.copy(braid), copy.copy(braid)
    with contextlib.closing(Residents()) as residents:
        fresh.residents, resident.residents = None, residents
        yield fresh, resident


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_process_answers_each_command_as_a_fresh_one(both, tmp_path, ranks):
    fresh, resident = both
    data = write_documents(tmp_path / "score.jsonl", models.documents([9, 70]))
    processes = set()
    for pattern in ("G-", "*-", "G-"):
        command = ("score", *models.flags(pattern), "--device", "cpu", "--data-path", data)
        assert resident(*command, ranks=ranks).stdout == fresh(*command, ranks=ranks).stdout != ""
        processes.add(resident.residents.living[ranks].process.pid)
    assert len(processes) == 1
    assert resident.refused("score", "--no-such-flag", ranks=ranks) == fresh.refused("score", "--no-such-flag")


def test_a_command_gets_its_own_environment(both, tmp_path):
    _, resident = both
    data = write_documents(tmp_path / "score.jsonl", models.documents([9]))
    command = ("score", *models.flags("-"), "--device", "cpu", "--data-path", data)
    resident(*command)
    assert "BRAID_CPU_ISA" in resident.refused(*command, env={"BRAID_CPU_ISA": "none"})
    resident(*command)
