"""Routers, routes and routing tables that cannot work."""

import models
import numpy as np
import pytest
from files import Stored, write_lines
from mixtures import GATED, SMALL, WORDS, Mixture


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--moe-router-topk 9", "--num-experts is only 8"),
        ("--moe-router-enable-expert-bias", "cannot go with softmax"),
        ("--moe-router-topk 1", "--moe-router-pre-softmax"),
        ("--moe-router-pre-softmax --moe-router-norm-topk-prob", "contradicts"),
        ("--moe-router-group-topk 2", "needs --moe-router-num-groups"),
        ("--moe-router-num-groups 2 --moe-router-group-topk 3", "--moe-router-num-groups is only 2"),
        ("--moe-router-num-groups 3 --moe-router-group-topk 1", "does not divide"),
        ("--moe-router-num-groups 4 --moe-router-group-topk 1 --moe-router-topk 3", "leaves only 2 experts"),
        ("--moe-router-num-groups 4 --moe-router-group-topk 3", "no expert would score a group"),
        ("--moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-group-score-topk 3", "has only 2 experts"),
        ("--moe-shared-expert-intermediate-size 8", "--disable-bias-linear"),
        ("--moe-shared-expert-gate", "needs --moe-shared-expert-intermediate-size"),
        ("--moe-aux-loss-coeff 0.1 0.2", "a coefficient for each type"),
        ("--moe-aux-loss-coeff much", "not 'much'"),
    ],
)
def test_wrong_routers_are_refused(braid, flags, message):
    assert message in braid.refused("plan", "--hybrid-layer-pattern", "E", *SMALL.split(), *flags.split())


def test_experts_need_a_count(braid):
    shape = ("--hybrid-layer-pattern", "E", "--hidden-size", 8, "--seq-length", 8)
    assert "--num-experts" in braid.refused("plan", *shape)


@pytest.mark.parametrize("command", ["score", "train"])
@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ([[[0, 1]]], "has 1 entries"),
        ([[[0, 1], [2, 3]]] * 3, "each of the decoder's 1 E layers"),
        ([[[0, 1, 2]]] * 3, "routed_experts[0][0] is [0,1,2]"),
        ([[[0, 1]], [[0, 8]]], "routed_experts[1][0] is [0,8], but the experts are 0 to 7"),
        ([[[3, -1]]] * 3, "only -1"),
        ([[[0, 1.5]]] * 3, "is [0,1.5]"),
        ([[[4, 4]]] * 3, "names expert 4 twice"),
        (7, "must be a list"),
    ],
)
def test_wrong_routes_are_refused(braid, tmp_path, command, routes, message):
    data = write_lines(
        tmp_path / "a.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [1, 2, 3], "routed_experts": routes}]
    )
    error = braid.refused(command, *models.flags("E/E"), "--data-path", data, "--device", "cpu")
    assert "a.jsonl:2" in error and message in error


@pytest.mark.parametrize(
    ("dtype", "entry", "message"),
    [("I32", 8, "row 127 of"), ("I32", -1, "holds -1"), ("I64", 2**32, "must be 0 to 7"), ("F32", 1, "I32 and I64")],
)
def test_a_wrong_hash_table_is_refused(braid, tmp_path, dtype, entry, message):
    model = Mixture(braid, tmp_path, "cpu", "E", GATED + "--moe-n-hash-layers 1")
    table = np.zeros((WORDS, 2), {"I32": "<i4", "I64": "<i8", "F32": "<f4"}[dtype])
    table[-1, -1] = entry
    model.change({"decoder.layers.0.mlp.router.tid2eid": Stored(dtype, table.shape, table.tobytes())})
    assert message in braid.refused("score", *model.flags, "--data-path", model.data)
