"""Watching and ending a run while it goes on."""

import contextlib
import os
import signal
import subprocess
import time


@contextlib.contextmanager
def started(braid, *arguments, ranks=1, **settings):
    """A running command, with its standard error in a pipe. It and its ranks are killed at the end."""
    command = braid.command(*arguments, ranks=ranks)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **settings) as process:
        try:
            yield process
        finally:
            for pid in ranks_of(process) if ranks > 1 else []:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.kill()


def ranks_of(process):
    if process.poll() is not None:
        return []
    with open(f"/proc/{process.pid}/task/{process.pid}/children") as children:
        return [int(pid) for pid in children.read().split()]


def wait_for(process, condition):
    """Returns at once if the process ends."""
    deadline = time.monotonic() + 120
    while process.poll() is None and not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def errors_after_kill(process):
    """Waits for the end. Open MPI's mpirun may deadlock as it closes, so it is killed if it outlives its ranks."""
    for _ in range(20):
        alone = not ranks_of(process)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=3)[1]
        if alone:
            process.kill()
    raise TimeoutError(f"ranks {ranks_of(process)} are still running")
