"""Megatron's formats beside the programs that define them: torch.distributed.checkpoint, torch.save and TensorBoard."""

import argparse
import re

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from files import read_lines, read_tensors
from megatron import facts, golden_run, unpacked
from models import score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.checkpoint import metadata, planner

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore::FutureWarning")

RUN, STEPS = golden_run("gpt")
SECTIONS = ["z", "x", "B", "C", "dt"], ["query", "key", "value", "z", "beta", "alpha"]


def iteration_of(folder):
    return folder / f"iter_{int((folder / 'latest_checkpointed_iteration.txt').read_text()):07d}"


def load_items(folder):
    """Every tensor and other item, read by torch."""
    listed = dcp.FileSystemReader(iteration_of(folder)).read_metadata().state_dict_metadata
    wanted = {
        key: item for key, item in listed.items() if "rng_state" not in key and "/" not in key.partition("optim")[2]
    }
    state = {
        key: torch.empty(item.size, dtype=item.properties.dtype) if hasattr(item, "size") else None
        for key, item in wanted.items()
        if "common_state" not in key and (hasattr(item, "size") or "megatron" in folder.name)
    }
    dcp.load(state, checkpoint_id=iteration_of(folder), no_dist=True)
    return state, set(listed)


def load_tensors(folder):
    return {key: value for key, value in load_items(folder)[0].items() if torch.is_tensor(value)}


def exported(braid, source, *flags):
    output = source.parent / "megatron"
    braid("convert", "--model", source, "--to", "megatron", "--output", output, *flags)
    return output


def saved_args(folder):
    return torch.load(iteration_of(folder) / "common.pt", weights_only=False)["args"]


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("gpt_dist", "transformer_layer"),
        ("moe_trained_dist", "transformer_layer"),
        ("hybrid_dist", "mtp_model_layer"),
        ("ling_dist", "mtp_model_layer"),
        ("ling_dist", "transformer_layer"),
    ],
)
def test_torch_reads_an_export_as_it_reads_megatrons_own(braid, tmp_path, name, spelling):
    source = unpacked(name, tmp_path)
    theirs, their_keys = load_items(source)
    ours, our_keys = load_items(exported(braid, source, "--mtp-spelling", spelling))
    respelt = {key: key.replace("mtp_model_layer", spelling) for key in their_keys}
    expected = {respelt[key]: tensor for key, tensor in theirs.items() if not key.startswith("optimizer")}
    assert {key for key, value in ours.items() if torch.is_tensor(value)} == expected.keys()
    for key, tensor in expected.items():
        assert ours[key].dtype == tensor.dtype and torch.equal(ours[key], tensor), key
    linears = {key for key in respelt.values() if re.search(r"(linear_\w+|_proj)\._extra_state", key)}
    assert linears and linears <= our_keys and all(ours[key] == [None] for key in linears)


def test_the_exported_arguments_are_megatrons(braid, tmp_path):
    args = saved_args(exported(braid, unpacked("ling_dist", tmp_path)))
    assert isinstance(args, argparse.Namespace)
    assert (args.hybrid_layer_pattern, args.num_layers, args.mtp_num_layers) == ("K-KE+E/+E", 6, 1)
    assert (args.add_bias_linear, args.layernorm_epsilon, args.params_dtype) == (False, 1e-6, torch.float32)
    assert (args.tensor_model_parallel_size, args.padded_vocab_size, args.multi_latent_attention) == (1, 128, True)


def shard(key, tensor, rank, ranks):
    """A tensor-parallel rank's part of one section or matrix."""
    if re.search(r"(out_proj|linear_proj|linear_fc2)\.weight", key):
        return tensor.chunk(ranks, 1)[rank]
    if "linear_fc1.weight" in key:
        return torch.cat([half.chunk(ranks)[rank] for half in tensor.chunk(2)])
    is_whole = re.search(r"layer_?norm|final_norm|[eh]norm|out_norm|router", key)
    return tensor if is_whole else tensor.chunk(ranks)[rank]


def in_memory(tensors, rank=0, ranks=1):
    """The hybrid model's torch_dist tensors as one tensor-parallel rank holds them."""
    state = {}
    for key, tensor in tensors.items():
        stem = key.rpartition(".")[0]
        if "experts.experts." in key:
            state |= {key.replace("experts.", "", 1) + str(e): shard(key, tensor[e], rank, ranks) for e in range(4)}
        elif "in_proj.weight." in key or "conv1d." in key:
            names = [f"{stem}.{name}" for name in SECTIONS["mixer" not in key] if f"{stem}.{name}" in tensors]
            state[stem] = torch.cat([tensors[name].chunk(ranks)[rank] for name in names])
        else:
            state[key] = shard(key, tensor, rank, ranks)
    return state


def assert_scores_as_hybrid(braid, tmp_path, folder):
    documents = facts("hybrid")["documents"]
    logprobs, _ = score(braid, tmp_path, ("--model", folder, "--fp32"), [d["input_ids"] for d in documents])
    assert np.concatenate(logprobs) == pytest.approx(np.concatenate([d["logprobs"] for d in documents]), abs=1e-4)
    for name, source in (("found", folder), ("expected", tmp_path / "hybrid_dist")):
        braid("convert", "--model", source, "--output", tmp_path / name)
    assert read_tensors(tmp_path / "found") == read_tensors(tmp_path / "expected")


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_hybrids_legacy_shards_are_joined_section_by_section(braid, tmp_path, protocol):
    source = unpacked("hybrid_dist", tmp_path)
    args = saved_args(exported(braid, source))
    args.tensor_model_parallel_size = 2
    for rank in range(2):
        model = in_memory(load_tensors(source), rank, 2)
        model["output_layer.weight"] = torch.nn.Parameter(model["output_layer.weight"].t().contiguous().t())
        (folder := tmp_path / f"legacy/mp_rank_0{rank}").mkdir(parents=True)
        torch.save({"args": args, "model": model}, folder / "model_optim_rng.pt", pickle_protocol=protocol)
    assert_scores_as_hybrid(braid, tmp_path, tmp_path / "legacy")


class Uneven(torch.Tensor):
    """A tensor whose rows torch saves as chunks of different sizes."""

    def __new__(cls, tensor):
        return tensor.as_subclass(cls)

    def __init__(self, tensor):
        self.tensor, self.cuts = tensor, sorted({0, 1, len(tensor) // 3, len(tensor)})

    def __create_write_items__(self, key, _):
        properties = metadata.TensorProperties(self.tensor.dtype)
        for first, end in zip(self.cuts, self.cuts[1:], strict=False):
            offsets = torch.Size([first] + [0] * (self.tensor.dim() - 1))
            chunk = metadata.ChunkStorageMetadata(offsets, self.tensor[first:end].shape)
            data = planner.TensorWriteData(chunk, properties, self.tensor.shape)
            yield planner.WriteItem(metadata.MetadataIndex(key, offsets), planner.WriteItemType.SHARD, tensor_data=data)

    def __get_tensor_shard__(self, index):
        return self.tensor[index.offset[0] : self.cuts[self.cuts.index(index.offset[0]) + 1]]


def as_dtensors(state):
    result = {}
    for key, tensor in state.items():
        halves = zip(("_w", "_v"), tensor.chunk(2), strict=True) if "linear_fc1.weight" in key else [("", tensor)]
        result |= {f"module.{key}{ending}": Uneven(half) for ending, half in halves}
    return result


@pytest.mark.parametrize("ranks", [1, 2])
def test_fsdp_dtensor(braid, tmp_path, ranks):
    source = unpacked("hybrid_dist", tmp_path)
    args, tensors = saved_args(exported(braid, source)), load_tensors(source)
    args.tensor_model_parallel_size, args.use_megatron_fsdp = ranks, True
    model, shards = in_memory(tensors), [in_memory(tensors, rank, ranks) for rank in range(ranks)]
    model |= {key: torch.cat([own[key] for own in shards]) for key in model if re.search(r"in_proj.weight|conv1d", key)}
    dcp.save({"model": as_dtensors(model), "args": args, "iteration": 3}, checkpoint_id=tmp_path / "fsdp", no_dist=True)
    assert_scores_as_hybrid(braid, tmp_path, tmp_path / "fsdp")


def test_a_run_goes_on_from_fsdp_dtensor(braid, tmp_path):
    source = unpacked("gpt_reshardable", tmp_path)
    args, tensors = saved_args(exported(braid, source)), load_tensors(source)
    args.consumed_train_samples, args.consumed_valid_samples = 24, 4

    def unstacked(prefix):
        own = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        result = {key: value for key, value in own.items() if "layers." not in key and "optimizer" not in key}
        for block in range(2):
            result |= {
                f"decoder.layers.{block}{k[14:]}": v[block] for k, v in own.items() if k.startswith("decoder.layers")
            }
        return as_dtensors(result)

    first, second = unstacked("optimizer.state.exp_avg."), unstacked("optimizer.state.exp_avg_sq.")
    moments = {f"module.{k}": {"exp_avg": first[k], "exp_avg_sq": second[k], "step": torch.tensor(6.0)} for k in first}
    state = {"model": unstacked(""), "optimizer": {"state": moments}, "args": args, "iteration": 6}
    dcp.save(
        state | {"opt_param_scheduler": {"num_steps": 24, "max_lr": 0.01}},
        checkpoint_id=tmp_path / "fsdp",
        no_dist=True,
    )
    braid("train", *RUN, "--load", tmp_path / "fsdp", "--metrics-file", tmp_path / "metrics.jsonl")
    losses = [step["lm_loss"] for step in read_lines(tmp_path / "metrics.jsonl")]
    assert losses == pytest.approx([step["lm_loss"] for step in STEPS[6:]], abs=1e-4)
    assert "--lr was 0.01 there" in braid.refused("train", *RUN, "--load", tmp_path / "fsdp", "--lr", 0.02)


def test_tensorboard_reads_megatrons_scalars_across_a_restart(braid, tmp_path):
    flags = (*RUN, "--model", unpacked("gpt_dist", tmp_path), "--save", tmp_path / "run", "--exit-interval", 7)
    for _ in range(2):
        braid("train", *flags, "--tensorboard-dir", tmp_path / "events", "--log-validation-ppl-to-tensorboard")
    events = EventAccumulator(str(tmp_path / "events")).Reload()
    names = ["lm loss", "learning-rate", "batch-size", "loss-scale", "grad-norm"]
    names += ["lm loss validation", "lm loss validation ppl"]
    assert sorted(events.Tags()["scalars"]) == sorted(names + [f"{name} vs samples" for name in names])

    def series(name):
        return {event.step: event.value for event in events.Scalars(name)}

    assert series("lm loss") == pytest.approx({step["iteration"]: step["lm_loss"] for step in STEPS}, abs=1e-4)
    assert series("grad-norm vs samples") == pytest.approx(
        {4 * s["iteration"]: s["grad_norm"] for s in STEPS}, rel=1e-3
    )
    assert series("lm loss validation") == pytest.approx(
        {i: STEPS[i - 1]["validation_loss"] for i in (6, 12)}, abs=1e-4
    )
    assert list(series("learning-rate").values())[:-1] == pytest.approx([step["learning_rate"] for step in STEPS[1:]])
