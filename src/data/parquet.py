"""Prints the rows of the Parquet file sys.argv[1] as JSON lines, then "end"; or else "error" and the cause."""

from __future__ import annotations

import json
import signal
import sys
from typing import Any

import pyarrow.parquet

BATCH_ROWS = 256


def without_nulls(value: Any) -> Any:
    """A column's structs all have the same fields, so a null stands for a key that the record did not have.

    A message's content is the exception: templates ask whether it is null.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        return {str(key): without_nulls(item) for key, item in value}
    if isinstance(value, list) and value and not isinstance(value[0], (int, float)):
        return [without_nulls(item) for item in value]
    return value


def spell(value: Any) -> str | None:
    """What JSON has no type for. Bytes that are not text, such as an image, become null."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        return None


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the reader may stop early
    output = sys.stdout.buffer
    try:
        with open(sys.argv[1], "rb") as file:  # given a name, pyarrow would take "s3:..." for an address
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(BATCH_ROWS, use_threads=False):
                for row in batch.to_pylist():
                    output.write(json.dumps(without_nulls(row), ensure_ascii=False, default=spell).encode() + b"\n")
        output.write(b"end\n")
    except Exception as failure:  # a damaged file can fail in many ways
        output.write(f"error {' '.join(str(failure).split()).rstrip('.')}\n".encode(errors="replace"))


main()
