"""Fixtures for the tests that run the program. BRAID_BUILD names the build folder."""

import contextlib
import ctypes
import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from resident import Residents

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / os.environ.get("BRAID_BUILD", "build")


def launcher(ranks):
    """The words that start a program on so many ranks. They share one GPU by posing as hosts of their own."""
    if ranks == 1:
        return []
    if not shutil.which("mpirun") or not (BUILD / "libbraid_mpi.so").exists():
        pytest.skip("braid was built without MPI")
    settings = "--allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca pml ob1 --quiet"
    sharing = 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$@"'
    settings += " -x ASAN_OPTIONS=detect_leaks=0"  # Open MPI leaks
    return ["mpirun", *settings.split(), "-np", ranks, "sh", "-c", sharing, "sh"]


class Braid:
    """Runs the program in the repository's root."""

    path = BUILD / "braid"
    residents = None

    def command(self, *arguments, ranks=1):
        return [str(word) for word in (*launcher(ranks), self.path, *arguments)]

    def __call__(self, *arguments, status=0, env=None, stdin="", cwd=ROOT, timeout=600, ranks=1):
        """Fails the test unless the exit status is `status`, or that is None. `env` adds to the environment."""
        command = self.command(*arguments, ranks=ranks)
        environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
        settings = {"env": environment, "cwd": cwd, "timeout": timeout}
        if self.residents:
            start = [*launcher(ranks), BUILD / "tests/braid_resident"]
            result = self.residents.run(start, ranks, self.command(*arguments), stdin, **settings)
        else:
            result = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", **settings)
        if status not in (None, result.returncode):
            pytest.fail(f"{' '.join(command)}\nexited with {result.returncode}, not {status}:\n{result.stderr}")
        return result

    def json_lines(self, *arguments, **settings):
        return [json.loads(line) for line in self(*arguments, **settings).stdout.split("\n") if line]

    def plan(self, *flags):
        return json.loads(self("plan", *flags, "--json").stdout)

    def needs_cuda(self):
        if re.search("cuda: +not built", self("--version").stdout):
            pytest.skip("braid was built without CUDA")

    def is_sanitised(self):
        return b"__asan_init" in self.path.read_bytes()

    def needs_true_memory(self):
        if self.is_sanitised():
            pytest.skip("the sanitisers take memory of their own")

    def peak_memory(self, *arguments):
        """The most resident bytes of a command that must succeed."""
        self.needs_true_memory()
        process = subprocess.Popen(self.command(*arguments), cwd=ROOT)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        assert process.returncode == 0
        return usage.ru_maxrss * 1024

    def refused(self, *arguments, **settings):
        """The message of a command that must end as the user's error."""
        return self(*arguments, status=2, **settings).stderr


@functools.cache
def has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def pytest_addoption(parser):
    parser.addoption("--resident", action="store_true", help="run braid's commands in processes that outlive them")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m gpu` selects the cases that need one."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "gpu" in item.fixturenames or parameters.get("device") == "cuda":
            item.add_marker("gpu")


@pytest.fixture(scope="session")
def braid(request):
    if not Braid.path.exists():
        pytest.fail(f"{Braid.path} is missing: run scripts/build")
    program = Braid()
    with contextlib.closing(Residents()) as residents:
        program.residents = residents if request.config.getoption("resident") else None
        yield program


@pytest.fixture(scope="session")
def extended_braid():
    """The program with the layer of docs/extending.md."""
    program = Braid()
    program.path = BUILD / "tests/braid_extended"
    return program


@pytest.fixture(scope="session")
def gpu(braid):
    if not has_gpu():
        pytest.skip("this machine has no GPU")
    braid.needs_cuda()
    return "cuda"


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture
def own_python(monkeypatch):
    """braid renders templates and reads Parquet with the tests' interpreter."""
    monkeypatch.setenv("BRAID_PYTHON", sys.executable)
