"""Whole runs."""

import ctypes as c
import json
from collections.abc import Callable
from typing import Any

from ._library import Failure, Observer, Option, checked, deferred_interrupt, flags_of, library

Metrics = dict[str, Any]


def train(on_step: Callable[[Metrics], object] | None = None, **options: Option) -> list[Metrics]:
    """Does what `braid train` does, and returns each step's metrics. On Ctrl-C, or if `on_step` raises or returns
    False, the run saves a checkpoint and stops after the step in hand."""
    steps: list[Metrics] = []
    flags, failure = flags_of(options), Failure()
    with deferred_interrupt() as raised:

        def observe(line: bytes, _: object) -> bool:
            steps.append(json.loads(line))
            try:
                return (on_step is None or on_step(steps[-1]) is not False) and not raised
            except BaseException as exception:
                raised.append(exception)
                return False

        library().braid_train(flags.words, flags.count, Observer(observe), None, c.byref(failure))
    checked(None, failure)
    return steps
