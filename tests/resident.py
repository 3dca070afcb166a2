"""Runs commands in a process that outlives them, since under a sanitiser most of a short command is its start."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path


class Resident:
    """One braid_resident on each rank. `start` is the words that launch it; `settings` go to Popen."""

    def __init__(self, start, ranks, settings):
        self.settings = settings
        self.temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self.temporary.name)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self.folder / "socket"))
            listener.listen(ranks)
            listener.settimeout(120)
            self.process = subprocess.Popen([*map(str, start), self.folder], stdin=subprocess.DEVNULL, **settings)
            self.ranks = [listener.accept()[0] for _ in range(ranks)]

    def output(self, stream):
        return (self.folder / stream).read_text("utf-8")

    def run(self, words, stdin, timeout):
        (self.folder / "arguments").write_bytes(b"".join(os.fsencode(word) + b"\0" for word in words))
        for stream, text in (("stdin", stdin), ("stdout", ""), ("stderr", "")):
            (self.folder / stream).write_text(text, "utf-8")
        for rank in self.ranks:
            rank.settimeout(timeout)
            rank.sendall(b"\0")
        answers = [rank.recv(1) for rank in self.ranks]
        status = max(answers)[0] if all(answers) else self.end()
        return subprocess.CompletedProcess(words, status, self.output("stdout"), self.output("stderr"))

    def end(self):
        """Returns the exit status. mpirun passes a SIGTERM on to its ranks."""
        for rank in self.ranks:
            rank.close()
        for insist in (self.process.terminate, self.process.kill):
            try:
                return self.process.wait(30)
            except subprocess.TimeoutExpired:
                insist()
        return self.process.wait()

    def close(self):
        """LeakSanitizer reports here on all the commands that have run."""
        assert self.end() == 0, self.output("stderr")


class Residents:
    """The latest resident of each number of ranks. Another environment or folder replaces it, and so does a failure of
    several ranks, which leave their GPU open."""

    def __init__(self):
        self.living = {}

    def take(self, start, ranks, settings):
        resident = self.living.pop(ranks, None)
        if resident and resident.settings == settings:
            return resident
        if resident:
            resident.close()
        return Resident(start, ranks, settings)

    def run(self, start, ranks, words, stdin, timeout, env, cwd):
        lasting = {name: value for name, value in env.items() if name != "PYTEST_CURRENT_TEST"}
        resident = self.take(start, ranks, {"env": lasting, "cwd": cwd})
        try:
            result = resident.run(words, stdin, timeout)
            if resident.process.poll() is None and (ranks == 1 or result.returncode == 0):
                self.living[ranks] = resident
            return result
        finally:
            if ranks not in self.living:
                resident.end()

    def close(self):
        while self.living:
            self.living.popitem()[1].close()
