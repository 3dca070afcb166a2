"""Reading and writing the files that the tests hand to the program, with NumPy alone."""

import json
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

DATA = Path(__file__).resolve().parent / "data"
NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "F64": "<f8", "I32": "<i4", "I64": "<i8", "U8": "u1"}


class Stored(NamedTuple):
    """A tensor as a file holds it, so that equality means the same bits."""

    dtype: str
    shape: tuple
    data: bytes

    def values(self):
        if self.dtype == "BF16":
            return (np.frombuffer(self.data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        return np.frombuffer(self.data, NUMPY_TYPES[self.dtype]).reshape(self.shape)

    @staticmethod
    def of(values):
        return Stored("F32", np.shape(values), np.asarray(values, "<f4").tobytes())


def read_tensors(path):
    """One safetensors file, or a model's directory."""
    path = Path(path)
    if path.is_dir():
        return {name: tensor for file in path.glob("model*.safetensors") for name, tensor in read_tensors(file).items()}
    raw = path.read_bytes()
    (length,) = struct.unpack("<Q", raw[:8])
    header, body = json.loads(raw[8 : 8 + length]), raw[8 + length :]
    header.pop("__metadata__", None)
    return {name: Stored(e["dtype"], tuple(e["shape"]), body[slice(*e["data_offsets"])]) for name, e in header.items()}


def write_tensors(path, tensors):
    header, offset = {}, 0
    for name, tensor in tensors.items():
        end = offset + len(tensor.data)
        header[name] = {"dtype": tensor.dtype, "shape": list(tensor.shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + b"".join(t.data for t in tensors.values()))
    return path


def read_values(path):
    return {name: tensor.values().astype(np.float64) for name, tensor in read_tensors(path).items()}


def read_json(path):
    return json.loads(Path(path).read_text())


def read_lines(path):
    """Only LF ends a line. `splitlines` would also cut at characters that a JSON string may hold, such as U+2028."""
    return [json.loads(line) for line in Path(path).read_text("utf-8").split("\n") if line]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_documents(path, documents):
    return write_lines(path, [{"input_ids": [int(token) for token in ids]} for ids in documents])


def read_indexed(prefix):
    """The sequences of Megatron's .bin and .idx, and the borders of the documents among them."""
    index = Path(f"{prefix}.idx").read_bytes()
    type_code, sequences, borders = struct.unpack_from("<BQQ", index, 17)
    ends = np.frombuffer(index, "<i4", sequences, 34).cumsum()
    tokens = np.split(np.fromfile(f"{prefix}.bin", {4: "<i4", 8: "<u2"}[type_code]), ends[:-1])
    return [part.tolist() for part in tokens], np.frombuffer(index, "<i8", borders, 34 + 12 * sequences).tolist()


def whole_norm(tensors):
    return float(np.sqrt(sum(np.sum(values**2) for values in tensors.values())))


def gradient_errors(found, expected):
    """Each tensor's L2 error, relative to its norm or, if that is tiny, to a share of the whole gradient's."""
    assert {name: values.shape for name, values in found.items()} == {n: v.shape for n, v in expected.items()}
    floor = 1e-4 * whole_norm(expected)
    return {name: np.linalg.norm(found[name] - v) / max(np.linalg.norm(v), floor) for name, v in expected.items()}


def assert_gradients_match(found, expected, tolerance=2e-4):
    assert not {name: error for name, error in gradient_errors(found, expected).items() if not error <= tolerance}
