"""What a GPU fuses, and what it does not keep, in whole models. The kernels' own tests are in tests/kernels/."""

import models
import numpy as np
import pytest
from files import assert_gradients_match, read_tensors

MODEL = models.flags("G-*-", "--ffn-hidden-size", 200, "--init-method-std", 0.05, head=64, hidden=128)
RUN = ("--mock-data", "--seq-length", 300, "--micro-batch-size", 1, "--global-batch-size", 2, "--eval-iters", 0)


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_the_products_gradients_are_those_of_the_cpu(braid, gpu, tmp_path, precision):
    weights = models.fresh_weights(braid, tmp_path / "fresh", MODEL)
    ids = models.documents([290, 37, 201])
    _, expected = models.gradients(braid, tmp_path, ("--model", weights), ids, "--device", "cpu")
    _, found = models.gradients(braid, tmp_path, ("--model", weights), ids, "--device", gpu, precision)
    assert_gradients_match(found, expected, 0.05)

    # The gates' gradients are 1e-5 of the whole, and what is left of larger terms. Only fp16 has the bits for them.
    resolved = {name: values for name, values in expected.items() if values.ndim == 2 or precision == "--fp16"}
    assert any("linear_fc1" in name for name in resolved)
    for name, values in resolved.items():
        assert np.linalg.norm(found[name] - values) < 0.05 * np.linalg.norm(values), name


def test_a_fused_product_that_is_recomputed_keeps_its_bits(braid, gpu, tmp_path):
    run = (*MODEL, *RUN, "--device", gpu, "--train-iters", 3)
    models.train(braid, tmp_path / "stored", *run)
    models.train(braid, tmp_path / "again", *run, "--recompute-granularity", "full", "--recompute-num-layers", 2)
    assert read_tensors(tmp_path / "again/hf") == read_tensors(tmp_path / "stored/hf")


def test_a_gpu_keeps_two_of_an_mlps_three_wide_tensors(braid):
    """And one of the two narrow ones, the stream and its norm. Planning needs no GPU."""

    def planned(layers):
        return models.planned_bytes(braid, *models.flags("-" * layers), "--device", "cuda", "--micro-batch-size", 1)

    braid.needs_cuda()
    columns = (planned(6) - planned(5)) / (2 * 16384)
    assert 2 * 48 + 32 <= columns < 2 * 48 + 32 + 8
