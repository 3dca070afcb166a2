"""libbraid.so through ctypes: braid.h's types and functions, its errors, and Ctrl-C."""

import contextlib
import ctypes as c
import functools
import json
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Scalar = str | int | float | bool | os.PathLike[str]
Option = Scalar | Sequence[Scalar] | NDArray[Any] | Mapping[str, Any] | None


class Error(RuntimeError):
    """A call failed."""


class InputError(Error, ValueError):
    """The caller's options, files or arguments are wrong."""


class Failure(c.Structure):
    _fields_ = [("status", c.c_int), ("message", c.c_char * 2048)]


class Tokens(c.Structure):
    _fields_ = [("ids", c.c_void_p), ("logprobs", c.c_void_p), ("count", c.c_int64)]


class Flags(c.Structure):
    _fields_ = [("words", c.POINTER(c.c_char_p)), ("count", c.c_int)]


class Place(c.Structure):
    _fields_ = [("rank", c.c_int32), ("ranks", c.c_int32)]


class RouteShape(c.Structure):
    _fields_ = [("layers", c.c_int32), ("top_k", c.c_int32)]


class RawCompletion(c.Structure):
    _fields_ = [
        ("tokens", Tokens),
        ("finish", c.c_char_p),
        ("text", c.c_void_p),
        ("text_size", c.c_size_t),
        ("routed_experts", c.c_void_p),
    ]


class RawDocument(c.Structure):
    _fields_ = [
        ("ids", c.c_void_p),
        ("count", c.c_int64),
        ("loss_mask", c.c_void_p),
        ("routed_experts", c.c_void_p),
        ("advantages", c.c_void_p),
        ("old_logprobs", c.c_void_p),
        ("sampler_logprobs", c.c_void_p),
        ("reference_logprobs", c.c_void_p),
        ("d_logprobs", c.c_void_p),
        ("d_entropies", c.c_void_p),
        ("logprobs", c.c_void_p),
        ("entropies", c.c_void_p),
        ("chosen_experts", c.c_void_p),
    ]


Log = c.CFUNCTYPE(None, c.c_bool, c.c_char_p, c.c_void_p)
Poll = c.CFUNCTYPE(c.c_bool, c.c_void_p)
Observer = c.CFUNCTYPE(c.c_bool, c.c_char_p, c.c_void_p)

# A function's result, then its arguments. ANY is any pointer.
ANY = c.c_void_p
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "braid_version": (c.c_char_p,),
    "braid_set_log": (None, Log, ANY),
    "braid_set_interrupt": (None, ANY, ANY),
    "braid_train": (c.c_bool, ANY, c.c_int, Observer, ANY, ANY),
    "braid_rank": (Place,),
    "braid_open": (ANY, ANY, c.c_int, c.c_bool, ANY),
    "braid_close": (None, ANY),
    "braid_vocabulary_size": (c.c_int64, ANY),
    "braid_routes": (RouteShape, ANY),
    "braid_encode": (c.c_bool, ANY, c.c_char_p, c.c_size_t, ANY, ANY),
    "braid_encode_bare": (c.c_bool, ANY, c.c_char_p, c.c_size_t, ANY, ANY),
    "braid_encode_chat": (c.c_bool, ANY, c.c_char_p, ANY, ANY, ANY),
    "braid_decode": (ANY, ANY, ANY, c.c_int64, ANY, ANY),
    "braid_sample": (c.POINTER(RawCompletion), ANY, ANY, c.c_int64, c.c_int64, ANY, ANY),
    "braid_score_documents": (c.c_bool, ANY, ANY, c.c_int64, c.c_bool, ANY, ANY),
    "braid_forward_backward": (c.c_char_p, ANY, ANY, c.c_int64, c.c_char_p, c.c_double, ANY, ANY),
    "braid_step": (c.c_bool, ANY, c.c_double, ANY, ANY),
    "braid_export": (c.c_bool, ANY, c.c_char_p, ANY),
    "braid_export_adapter": (c.c_bool, ANY, c.c_char_p, ANY),
}


def _with_keywords(message: bytes) -> str:
    """The library speaks of --lora-rank, and this package's users of lora_rank."""
    text = message.decode(errors="replace")
    return re.sub(r"(?<![^\s(])--([a-z][a-z0-9-]*)", lambda match: match[1].replace("-", "_"), text)


@Log
def _log(is_warning: bool, line: bytes, _: object) -> None:
    logging.getLogger("braid").log(logging.WARNING if is_warning else logging.INFO, "%s", _with_keywords(line))


def _library_path() -> str:
    """The one that BRAID_LIBRARY names, the wheel's own, a checkout's build, or the system's."""
    package = Path(__file__).resolve().parent
    folders = [package, package.parent.parent / os.environ.get("BRAID_BUILD", "build")]
    found = [folder / "libbraid.so" for folder in folders if (folder / "libbraid.so").exists()]
    return os.environ.get("BRAID_LIBRARY") or str(found[0] if found else "libbraid.so")


@functools.cache
def library() -> c.CDLL:
    try:
        loaded = c.CDLL(_library_path())
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as cause:
        raise Error(f"{cause}\nRun scripts/build, or name libbraid.so in BRAID_LIBRARY.") from cause
    if sys.executable:  # chat templates run in a Python child, and this one has the dependencies
        os.environ.setdefault("BRAID_PYTHON", sys.executable)
    loaded.braid_set_log(_log, None)
    return loaded


def version() -> str:
    """The library's version."""
    return str(library().braid_version().decode())


def c_string(value: Scalar) -> bytes:
    word = os.fsencode(value if isinstance(value, str | os.PathLike) else str(value))
    if b"\0" in word:
        raise InputError(f"{value!r} holds a NUL character.")
    return word


def _items(value: Option) -> list[Any]:
    if isinstance(value, Mapping):
        return [json.dumps(dict(value))]
    if isinstance(value, np.ndarray):
        return list(value.flat)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def flags_of(options: Mapping[str, Option]) -> Flags:
    """None, like an empty list, leaves an option as it is."""
    words = []
    for name, value in options.items():
        for index, item in enumerate(_items(value)):  # after an equals sign, no text is taken for a flag
            words.append(c_string(f"--{name}{'+=' if index else '='}") + c_string(item))
    return Flags((c.c_char_p * len(words))(*words), len(words))


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[list[BaseException]]:
    """An exception cannot cross C. So what SIGINT's handler raises is put in the list, and raised at the end."""
    raised: list[BaseException] = []
    previous = signal.getsignal(signal.SIGINT)
    in_charge = callable(previous) and threading.current_thread() is threading.main_thread()

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            if callable(previous):
                previous(number, frame)
        except BaseException as exception:
            raised.append(exception)

    if in_charge:
        signal.signal(signal.SIGINT, handle)
    try:
        yield raised
    finally:
        if in_charge:
            signal.signal(signal.SIGINT, previous)
    if raised:
        raise raised[0]


def checked(result: Any, failure: Failure) -> Any:
    if failure.status:
        raise (InputError if failure.status == 2 else Error)(_with_keywords(failure.message))
    return result


def call(name: str, *arguments: object) -> Any:
    """Calls a function whose last argument is a braid_error."""
    failure = Failure()
    with deferred_interrupt() as raised:
        poll = Poll(lambda _: bool(raised))  # running any Python code also runs the handlers of pending signals
        library().braid_set_interrupt(poll, None)
        try:
            result = getattr(library(), name)(*arguments, c.byref(failure))
        finally:
            library().braid_set_interrupt(None, None)
        if raised and name == "braid_open":
            library().braid_close(result)
    return checked(result, failure)
