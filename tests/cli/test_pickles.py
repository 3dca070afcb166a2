"""A checkpoint's pickles are data: odd ones are passed over or refused, and never acted on."""

import argparse
import collections
import io
import os
import pickle
import subprocess
import zipfile

import numpy as np
import pytest
from files import DATA, read_tensors
from megatron import unpacked

MODEL = {"hybrid_layer_pattern": "-", "hidden_size": 2, "ffn_hidden_size": 2, "normalization": "RMSNorm"}
MODEL |= {"add_bias_linear": False, "position_embedding_type": "none"}
SHAPES = {
    "embedding.word_embeddings.weight": (4, 2),
    "decoder.layers.0.mlp.linear_fc1.layer_norm_weight": (2,),
    "decoder.layers.0.mlp.linear_fc1.weight": (2, 2),
    "decoder.layers.0.mlp.linear_fc2.weight": (2, 2),
    "decoder.final_norm.weight": (2,),
}
NORM = "decoder.final_norm.weight"


class Touch:
    """Unpickling this would create a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def rebuild_tensor_v2_():
    """Stands for torch's function, whose name is as long."""


class View:
    def __init__(self, shape, offset=0, strides=None):
        self.arguments = (Storage(), offset, shape, strides or (2, 1)[-len(shape) :], False, collections.OrderedDict())

    def __reduce__(self):
        return rebuild_tensor_v2_, self.arguments


class Storage:
    pass


class Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return ("storage", Storage, "0", "cpu", 8) if isinstance(value, Storage) else None


def write_legacy(folder, args=None, model=None, state=None, data=None, compression=zipfile.ZIP_STORED):
    """A checkpoint of one rank, written without torch."""
    weights = {name: View(shape) for name, shape in SHAPES.items()} | (model or {})
    stream = io.BytesIO()
    Pickler(stream, 2).dump({"args": argparse.Namespace(**MODEL | (args or {})), "model": weights} | (state or {}))
    own = stream.getvalue().replace(f"{__name__}\nrebuild_tensor_v2_".encode(), b"torch._utils\n_rebuild_tensor_v2")
    (folder / "mp_rank_00").mkdir(parents=True)
    with zipfile.ZipFile(folder / "mp_rank_00/model_optim_rng.pt", "w", compression) as archive:
        archive.writestr("any/data.pkl", data or own.replace(f"{__name__}\nStorage".encode(), b"torch\nFloatStorage"))
        archive.writestr("any/data/0", np.arange(8, dtype="<f4").tobytes())
    return folder


def convert(folder):
    return ("convert", "--model", folder, "--output", folder.parent / "out")


def test_a_call_where_nothing_is_needed_is_passed_over(braid, tmp_path):
    call, loop = Touch(tmp_path / "ran"), []
    loop.append(loop)
    odd = {"args": {"hook": call}, "model": {"x._extra_state": call}, "state": {"rng": [call, loop, 2**200, {1}, b"x"]}}
    braid(*convert(write_legacy(tmp_path / "in", **odd)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("place", [("args", "hidden_size"), ("model", NORM), ("state", "model"), ("state", "args")])
def test_a_call_in_place_of_data_is_refused_by_name(braid, tmp_path, place):
    folder = write_legacy(tmp_path / "in", **{place[0]: {place[1]: Touch(tmp_path / "ran")}})
    assert "posix.mkdir" in braid.refused(*convert(folder))
    assert not (tmp_path / "ran").exists()


def test_a_call_in_place_of_the_metadata_is_refused_by_name(braid, tmp_path):
    folder = unpacked("gpt_dist", tmp_path)
    (folder / "iter_0000000/.metadata").write_bytes(pickle.dumps(Touch(tmp_path / "ran"), 4))
    assert "posix.mkdir" in braid.refused(*convert(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"model": {NORM: View((2,), offset=7)}}, "do not fit its 32 bytes"),
        ({"model": {NORM: View((2,), strides=(2**62,))}}, "do not fit"),
        ({"model": {NORM: View((2**40,), strides=(0,))}}, "do not fit"),
        ({"model": {NORM: View((3,))}}, "has the shape [3]"),
        ({"model": {NORM: None}}, f"no tensor {NORM}"),
        ({"model": {"language_model": {}}}, "before Megatron-Core"),
        ({"args": {"qk_l2_norm": True}}, "--qk-l2-norm is not supported"),
        ({"args": {"tensor_model_parallel_size": 2}}, "tensor-parallel rank 1 of 2"),
        ({"compression": zipfile.ZIP_DEFLATED}, "is compressed"),
        ({"data": b"\x80\x02}q"}, "cut short"),
        ({"data": b"\x80\x02h\x05."}, "has not given"),
        ({"data": b"\x80\x02Nr\xff\xff\xff\x7f."}, "out of order"),
        ({"data": b"\x80\x02(iposix\nmkdir\n."}, "opcode 0x69"),
        ({"data": b"\x80\x02X\xff\xff\xff\xff."}, "cut short"),
        ({"data": b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b"."}, "its args are missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_checkpoint_is_refused(braid, tmp_path, fault, words):
    assert words in braid.refused(*convert(write_legacy(tmp_path / "in", **fault)))


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        (".metadata", None, "hidden file"),
        ("__1_0.distcp", None, "__1_0.distcp"),
        ("__1_0.distcp", lambda data: data[:50_000], "cut short"),
        ("metadata.json", lambda data: data.replace(b'"torch_dist"', b'"zarr"'), "zarr format"),
    ],
)
def test_an_incomplete_copy_is_refused(braid, tmp_path, file, change, words):
    path = unpacked("gpt_dist", tmp_path) / "iter_0000000" / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert words in braid.refused(*convert(path.parent))


@pytest.mark.parametrize("file", ["gpt_flattened/iter_0000006/.metadata", "gpt_legacy/*/mp_rank_01/*.pt"])
def test_damage_anywhere_is_never_a_crash(braid, tmp_path, file):
    folder = unpacked(file.split("/")[0], tmp_path)
    (path,) = tmp_path.glob(file)
    sound, generator = np.frombuffer(path.read_bytes(), "u1"), np.random.default_rng(0)
    run = ("--data-path", DATA / "megatron/data/small_text_document", "--train-iters", 7, "--threads", 1)
    run += ("--override-opt-param-scheduler", "--finetune=" + str("legacy" in file), "--seq-length", 4)
    statuses = set()
    for _ in range(40):
        damaged = sound.copy()
        damaged[generator.integers(len(sound))] = generator.integers(256)
        path.write_bytes(damaged.tobytes())
        result = subprocess.run(braid.command("train", "--load", folder, *run), capture_output=True)
        statuses.add(result.returncode)
        assert result.returncode in (0, 2) or b"so the run stops" in result.stderr, result.stderr
    assert {0, 2} <= statuses


def test_an_early_hybrid_has_its_pattern_in_its_weights_alone(braid, tmp_path):
    folder = write_legacy(tmp_path, args={"hybrid_layer_pattern": None, "num_layers": 1, "hybrid_mlp_ratio": 1.0})
    assert braid.plan("--model", folder)["pattern"] == "-"


def test_a_zip64_archive_is_read(braid, tmp_path, monkeypatch):
    plain = write_legacy(tmp_path / "plain/in")
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    wide = write_legacy(tmp_path / "wide/in")
    assert b"PK\x06\x06" in (wide / "mp_rank_00/model_optim_rng.pt").read_bytes()
    for folder in (plain, wide):
        braid(*convert(folder))
    assert read_tensors(tmp_path / "wide/out") == read_tensors(tmp_path / "plain/out")
