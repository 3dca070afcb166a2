"""Small models made from flags, and ways to run them."""

import numpy as np
import pytest
from files import Stored, assert_gradients_match, read_lines, read_tensors, read_values, write_documents, write_tensors

VOCABULARY = 256
TIMES = ("elapsed_seconds", "tokens_per_second", "sampled_tokens_per_second", "tflops", "mfu")


def flags(pattern, *more, head=16, hidden=32):
    """`head` is the size of every kind of head."""
    return (
        *("--preset", "modern", "--hybrid-layer-pattern", pattern, "--hidden-size", hidden, "--ffn-hidden-size", 48),
        *("--num-attention-heads", 2, "--kv-channels", head),
        *("--linear-num-key-heads", 2, "--linear-num-value-heads", 2),
        *("--linear-key-head-dim", head, "--linear-value-head-dim", head, "--init-method-std", 0.15, *more),
    )


def documents(lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(1, VOCABULARY, length).tolist() for length in lengths]


def fresh_weights(braid, folder, model_flags, *more):
    """Returns a checkpoint that holds the model's initial weights under Megatron's names."""
    run = ("--mock-data", "--seq-length", 8, "--global-batch-size", 1, "--train-iters", 1, "--eval-iters", 0)
    braid("train", *model_flags, *run, "--lr", 0, "--device", "cpu", "--save", folder, *more)
    return folder / "iter_0000001"


def edit_weights(checkpoint, change):
    """`change(name, values)` gives a tensor's new values, or None."""
    tensors = read_tensors(checkpoint)
    for name, tensor in tensors.items():
        values = change(name, tensor.values())
        if values is not None:
            tensors[name] = Stored.of(np.broadcast_to(values, tensor.shape))
    write_tensors(checkpoint / "model.safetensors", tensors)


def score(braid, folder, model_flags, ids, *more):
    """Each document's log-probabilities, and the summary."""
    data = write_documents(folder / "score.jsonl", ids)
    *lines, summary = braid.json_lines("score", *model_flags, "--data-path", data, *more)
    return [line["logprobs"] for line in lines], summary


def gradients(braid, folder, model_flags, ids, *more):
    """Each document's log-probabilities, and the gradient of the summed loss."""
    path = folder / "gradients.safetensors"
    logprobs, summary = score(braid, folder, model_flags, ids, "--grads", path, *more)
    return logprobs, {name: values * summary["tokens"] for name, values in read_values(path).items()}


def assert_packing_changes_nothing(braid, folder, model_flags, ids, tolerance=2e-5):
    """Documents in one batch have the scores that they have alone, and the sum of their gradients."""
    logprobs, packed = gradients(braid, folder, model_flags, ids)
    alone = [gradients(braid, folder, model_flags, [document]) for document in ids if len(document) > 1]
    assert np.concatenate(logprobs) == pytest.approx(np.concatenate([own for [own], _ in alone]), abs=tolerance)
    assert_gradients_match(packed, {name: sum(part[name] for _, part in alone) for name in packed})


def assert_decoding_matches_scoring(braid, folder, model_flags, prompts, new_tokens, *sampling, tolerance=2e-4):
    """Returns the answers."""
    data = write_documents(folder / "prompts.jsonl", prompts)
    run = ("--data-path", data, "--max-new-tokens", new_tokens, "--ignore-eos", "--json", *sampling)
    answers = braid.json_lines("generate", *model_flags, *run)
    assert len(answers) >= len(prompts)
    scored, _ = score(braid, folder, model_flags, [answer["input_ids"] + answer["output_ids"] for answer in answers])
    for answer, logprobs in zip(answers, scored, strict=True):
        assert answer["logprobs"] == pytest.approx(logprobs[-new_tokens:], abs=tolerance)
    return answers


def train(braid, folder, *run_flags, **settings):
    """The metrics of a run saved in `folder`."""
    braid("train", *run_flags, "--save", folder, **settings)
    return read_lines(folder / "metrics.jsonl")


def train_unsaved(braid, folder, *run_flags, **settings):
    """The metrics of a run that writes nothing else."""
    path = folder / "metrics.jsonl"
    path.unlink(missing_ok=True)
    braid("train", *run_flags, "--metrics-file", path, **settings)
    return read_lines(path)


def without_times(steps, *other_keys):
    return [{key: value for key, value in step.items() if key not in (*TIMES, *other_keys)} for step in steps]


def planned_bytes(braid, *run_flags):
    """At a length where the activations, and not the kernels' scratch, decide it."""
    return braid.plan(*run_flags, "--seq-length", 16384)["peak_memory_bytes"]


def saves_memory(device, recompute):
    """Whether these recomputation flags keep less than the default. A GPU never keeps some parts."""
    named = set(recompute[recompute.index("--recompute-modules") + 1 :]) if "--recompute-modules" in recompute else None
    return device == "cpu" or named is None or not named <= {"mlp_act", "gdn_norm_out"}


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
