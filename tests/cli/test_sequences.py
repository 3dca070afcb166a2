"""What must hold of every sequence layer, in whole models. tests/kernels holds the same of each kernel."""

import models
import numpy as np
import pytest
from files import assert_gradients_match, whole_norm

MIXERS = ["G-", "*-", "M", "K", "+", "*E"]
PRECISIONS = ["--fp32", "--bf16"]


@pytest.mark.parametrize("pattern", MIXERS)
def test_packed_documents_match_their_runs_alone(braid, device, tmp_path, pattern):
    """Some lengths lie round the chunk size."""
    model = models.flags(pattern, "--device", device, "--fp32")
    models.assert_packing_changes_nothing(braid, tmp_path, model, models.documents([45, 70, 13, 63, 64, 65]))


def test_positions_start_again_in_each_document(braid, device, tmp_path):
    """Rotary positions could not show it, since only their differences count."""
    model = models.flags("*-", "--position-embedding-type", "learned_absolute", "--device", device, "--fp32")
    models.assert_packing_changes_nothing(braid, tmp_path, model, models.documents([45, 70, 13]))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("pattern", MIXERS)
def test_rewriting_a_document_or_a_tail_changes_no_other_bit(braid, device, tmp_path, pattern, precision):
    model = models.flags(pattern, "--moe-ffn-hidden-size", 16, "--device", device, precision, head=64)
    first, second, third = models.documents([45, 70, 40])
    other_first, _, other_third = models.documents([45, 70, 40], seed=1)
    before, _ = models.score(braid, tmp_path, model, [first, second, third])
    after, _ = models.score(braid, tmp_path, model, [other_first, second, third[:20] + other_third[20:]])
    assert after[0] != before[0]
    assert after[1] == before[1]
    assert after[2][:19] == before[2][:19]
    assert after[2][20:] != before[2][20:]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_decay_that_underflows_matches_decoding(braid, device, tmp_path, precision):
    """At a log-decay of about -30 a token, the chunked form gives what the token-by-token step gives."""
    checkpoint = models.fresh_weights(braid, tmp_path / "run", models.flags("G-", head=64))
    models.edit_weights(checkpoint, lambda name, _: np.log(30 / np.log1p(np.e)) if name.endswith("A_log") else None)
    model = ("--model", checkpoint, "--device", device, precision)
    [answer] = braid.json_lines("generate", *model, "--prompt", "a", "--max-new-tokens", 140, "--ignore-eos", "--json")
    [logprobs], gradient = models.gradients(braid, tmp_path, model, [answer["input_ids"] + answer["output_ids"]])
    assert logprobs == pytest.approx(answer["logprobs"], abs=2e-4 if precision == "--fp32" else 0.15)
    assert np.isfinite(whole_norm(gradient))


@pytest.mark.parametrize("head", [32, 64, 128, 256])
def test_every_gradient_at_the_tuned_head_sizes(braid, device, tmp_path, head):
    """Each tensor on its own, the small gate tensors too, against the CPU in fp32."""
    if device == "cpu":
        pytest.skip("it compares a GPU with the CPU")
    shape = ("--linear-num-value-heads", 4, "--qk-layernorm", "--attention-output-gate", "--init-method-std", 0.03)
    model = models.flags("G-*-", *shape, head=head, hidden=256)
    checkpoint = models.fresh_weights(braid, tmp_path / "run", model)
    models.edit_weights(checkpoint, lambda name, values: values - 4 if name.endswith("A_log") else None)  # long memory
    ids = models.documents([300, 1, 129, 517])
    _, expected = models.gradients(braid, tmp_path, ("--model", checkpoint, "--device", "cpu"), ids)
    for precision, tolerance in [("--fp32", 2e-4), ("--fp16", 1e-2), ("--bf16", 6e-2)]:
        _, found = models.gradients(braid, tmp_path, ("--model", checkpoint, "--device", device, precision), ids)
        assert_gradients_match(found, expected, tolerance)


def test_offsets_past_two_to_the_31(braid, device, tmp_path):
    """The input projection has 2^18 rows of over 2^13 columns, and the last document is as it is alone."""
    if device == "cpu":
        pytest.skip("it takes minutes on a CPU, where tests/kernels checks each kernel's offsets")
    wide = ("--linear-num-key-heads", 16, "--linear-num-value-heads", 16, "--ffn-hidden-size", 4160)
    model = models.flags("G-", *wide, "--device", device, "--seq-length", 4096, "--micro-batch-size", 64, head=128)
    ids = models.documents([4096] * 64)
    packed, _ = models.score(braid, tmp_path, model, ids)
    [alone], _ = models.score(braid, tmp_path, model, ids[-1:])
    assert np.abs(np.array(packed[-1]) - alone).mean() < 0.01
