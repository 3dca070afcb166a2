"""Checkpoints that Megatron saved, and its own numbers for them."""

import tarfile

from files import DATA, read_json

MEGATRON = DATA / "megatron"
TOKENIZER = ("--tokenizer-type", "NullTokenizer", "--vocab-size", 128)


def unpacked(name, folder):
    """A copy that the test may change."""
    with tarfile.open(MEGATRON / "saved" / f"{name}.tar.xz") as archive:
        for member in archive:
            if member.isfile():
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder / name


def facts(model):
    return read_json(MEGATRON / "checkpoints" / f"{model}.json")


def golden_run(model, name="adamw"):
    """The flags of one of Megatron's runs, without the model's, and its steps."""
    (run,) = (run for run in facts(model)["runs"] if run["name"] == name)
    flags = [MEGATRON / word if word.startswith("data/") else word for word in run["flags"]]
    return (*flags, *TOKENIZER, "--device", "cpu", "--threads", 1), run["steps"]
