"""The largest attention logits, QK clip, and the scans' statistics, against float64 formulas."""

from functools import partial

import mixer_formulas as formulas
import models
import numpy as np
import pytest
from files import DATA, read_tensors, read_values, write_documents
from mixer_formulas import Weights, by_head, cut, sigmoid, unit

SIZES = """--num-attention-heads 4 --kv-channels 8 --group-query-attention --num-query-groups 2 --kv-lora-rank 20
    --qk-head-dim 8 --qk-pos-emb-head-dim 12 --v-head-dim 10 --mamba-head-dim 8 --mamba-state-dim 16
    --mamba-num-groups 2"""
MIXERS = {
    "*": partial(formulas.attention, groups=2),
    "+": partial(formulas.mla, frequencies=formulas.plain_frequencies(12)),
}
WORDS = "embedding.word_embeddings.weight"


def one_pass(folder, ids, device, *more):
    """Steps that each see all documents: padded rows of 100, in micro-batches of two, the last of them not full."""
    data = write_documents(folder / "data.jsonl", ids)
    rows = ("--sft", "--seq-length", 100, "--micro-batch-size", 2, "--global-batch-size", 4, "--split", "100,0,0")
    rate = ("--lr", 0.01, "--lr-decay-style", "constant", "--lr-warmup-iters", 0)
    return ("--data-path", data, *rows, *rate, "--device", device, "--fp32", *more)


def largest_logits(monkeypatch, tensors, documents):
    """Each head's, by layer, for the pattern *+/+*."""
    found, attend = {}, formulas.attend

    def run(names, symbols, x):
        for name, symbol in zip(names, symbols, strict=True):

            def watched(q, k, v, scale, *rest, name=name):
                logits = np.where(np.tri(len(q), dtype=bool), scale * np.einsum("thc,jhc->htj", q, k), -np.inf)
                found[name] = np.maximum(found.get(name, -np.inf), logits.max((1, 2)))
                return attend(q, k, v, scale, *rest)

            monkeypatch.setattr(formulas, "attend", watched)
            x = x + MIXERS[symbol](Weights(tensors).under(name), x)
        return x

    mtp = Weights(tensors, "mtp.layers.0.")
    for ids in documents:
        x = run([f"decoder.layers.{i}" for i in (0, 1)], "*+", tensors[WORDS][ids])
        hidden, ahead = Weights(tensors).norm("decoder.final_norm.", x), tensors[WORDS][[*ids[1:], 0]]
        x = mtp.linear("eh_proj", np.hstack([mtp.norm("enorm.", ahead), mtp.norm("hnorm.", hidden)]))
        run([f"mtp.layers.0.transformer_layer.layers.{i}" for i in (0, 1)], "+*", x)
    return found


def row_factors(tensors, layer, logits, threshold, alpha):
    """What QK clip multiplies each row of a layer's matrices by, in Megatron's order."""

    def by_row(eta, powers, rows):
        return (eta[:, None] ** np.repeat(powers, rows)).reshape(-1, 1)

    prefix, eta = f"{layer}.self_attention.", np.minimum(1, threshold / logits)
    if f"{prefix}linear_qkv.weight" in tensors:
        gates = len(tensors[f"{prefix}linear_qkv.weight"]) // 2 - 32
        factors = by_row(eta.reshape(2, 2).min(1), [alpha, 0, 1 - alpha, 0], [16, gates, 8, 8])
        return {f"{prefix}linear_qkv.weight": factors}
    queries = "linear_q_proj" if f"{prefix}linear_q_proj.weight" in tensors else "linear_q_up_proj"
    return {
        f"{prefix}{queries}.weight": by_row(eta, [alpha, 1], [8, 12]),
        f"{prefix}linear_kv_up_proj.weight": by_row(eta, [1 - alpha, 0], [8, 10]),
    }


@pytest.mark.parametrize("shape", ["", "--attention-output-gate --q-lora-rank 32 --add-qkv-bias"])
def test_qk_clip_scales_the_heads_above_the_threshold_inside_mtp_too(braid, device, tmp_path, monkeypatch, shape):
    start = models.fresh_weights(braid, tmp_path / "start", models.flags("*+/+*", *SIZES.split(), *shape.split()))
    ids = models.documents([70, 80, 5, 90, 1])
    logits = largest_logits(monkeypatch, read_values(start), ids)
    threshold = min(heads.max() for heads in logits.values()) * 0.97
    assert any(heads.min() < threshold for heads in logits.values())

    run = ("--model", start, *one_pass(tmp_path, ids, device))
    clip = ("--qk-clip", "--qk-clip-threshold", threshold, "--qk-clip-alpha", 0.3)
    ways = {
        "plain": (),
        "logged": ("--log-max-attention-logit",),
        "clipped": (*clip, "--log-layer-statistics"),
        "recomputed": (*clip, "--recompute-granularity", "full"),
    }
    steps = {way: models.train(braid, tmp_path / way, *run, *flags)[0] for way, flags in ways.items()}
    saved = {way: read_tensors(tmp_path / way / "iter_0000001") for way in ways}
    assert "max_attention_logit" not in steps.pop("plain")
    for step in steps.values():
        assert step["max_attention_logit"] == pytest.approx(np.max(list(logits.values())), rel=1e-4)
    assert saved["logged"] == saved["plain"]
    assert saved["recomputed"] == saved["clipped"]

    factors, updated = {}, read_values(tmp_path / "plain/iter_0000001")
    for layer, heads in logits.items():
        assert steps["clipped"]["layers"][layer]["max_attention_logit"] == pytest.approx(heads.max(), rel=1e-4)
        factors |= row_factors(updated, layer, heads, threshold, 0.3)
    for name, values in updated.items():
        np.testing.assert_allclose(saved["clipped"][name].values(), values * factors.get(name, 1), 1e-4, err_msg=name)
    for moment in ("first_moment.safetensors", "second_moment.safetensors"):
        files = [(tmp_path / way / "iter_0000001" / moment).read_bytes() for way in ("plain", "clipped")]
        assert files[0] == files[1]


def test_logits_that_are_all_negative_are_reported_at_every_step(braid, device, tmp_path):
    """Real tokens have k = -q. Padding is token 0, whose embedding of zeros gives logits of 0."""
    model = models.flags("*", "--position-embedding-type", "none", head=4)
    start = models.fresh_weights(braid, tmp_path / "start", model)
    fused = np.tile(np.repeat([1, -1, 1], 4), 2)[:, None] / 32
    changes = {WORDS: np.arange(models.VOCABULARY)[:, None], "decoder.layers.0.self_attention.linear_qkv.weight": fused}
    models.edit_weights(start, lambda name, _: changes.get(name))
    run = one_pass(tmp_path, models.documents([70, 80]), device, "--train-iters", 2, "--lr", 0, "--qk-clip")
    steps = models.train(braid, tmp_path / "run", "--model", start, *run)
    assert [step["max_attention_logit"] for step in steps] == pytest.approx([-2, -2], rel=1e-4)
    assert read_tensors(tmp_path / "run/iter_0000002") == read_tensors(start)


@pytest.mark.parametrize("flag", ["--qk-clip", "--log-max-attention-logit"])
def test_compressed_attention_refuses_the_flags_of_logits(braid, flag):
    assert f"{flag} is not defined for" in braid.refused("plan", "--model", DATA / "models/deepseek_v4", flag)


def scan_inputs(symbol, layer, x):
    """Keys, values, log-decays and beta, each [tokens, heads, ...]."""
    w = layer.under("mixer" if symbol == "M" else "self_attention")
    u = layer.norm("input_layernorm.", x) if symbol == "K" else w.norm("in_proj.layer_norm_", x)
    p, heads = w.linear("in_proj", u), len(w["A_log"])
    if symbol == "M":
        _, xbc, raw = cut(p, 64, 128)
        v, k, _ = cut(w.convolve(xbc), 64, 32)
        k, beta = np.repeat(by_head(k, 2), 4, 1), np.logaddexp(0, raw + w["dt_bias"])
    else:
        _, k, v = cut(w.convolve(p[:, :96]), 32, 32)
        raw, beta = (p[:, 96:128], w.linear("beta_proj", u)) if symbol == "K" else (p[:, 130:], p[:, 128:130])
        k, beta = unit(by_head(k, heads)), sigmoid(beta)
    log_decay = -np.exp(w["A_log"])[:, None] * np.logaddexp(0, by_head(raw + w["dt_bias"], heads))
    return k, by_head(v, heads), log_decay, beta[..., None]


def last_state(symbol, inputs):
    state = np.zeros((inputs[0].shape[1], inputs[0].shape[2], inputs[1].shape[2]))
    for k, v, log_decay, beta in zip(*inputs, strict=True):
        state = np.exp(log_decay)[:, :, None] * state
        error = v if symbol == "M" else v - np.einsum("hk,hkv->hv", k, state)
        state = state + k[:, :, None] * (beta * error)[:, None]
    return state


@pytest.mark.parametrize("symbol", ["G", "K", "M"])
def test_gate_decay_and_state_norm(braid, device, tmp_path, symbol):
    start = models.fresh_weights(braid, tmp_path / "start", models.flags(symbol, *SIZES.split()))
    models.edit_weights(start, lambda name, values: values - 3 if name.endswith("A_log") else None)
    run = ("--model", start, *one_pass(tmp_path, models.documents([70, 80, 5, 90, 1, 12]), device))
    decays, states, tensors = [], [], read_values(start)
    rows = braid.json_lines("peek", *run, "--rows", 3, "--json")
    for row in rows:
        documents = np.split(row["input_ids"], row["cu_seqlens"][1:])[:-1]
        inputs = [scan_inputs(symbol, Weights(tensors, "decoder.layers.0."), tensors[WORDS][ids]) for ids in documents]
        decays += [np.exp(log_decay) for _, _, log_decay, _ in inputs]
        states.append(last_state(symbol, inputs[-1]))
    assert len(decays) == 6

    logged = ("--log-layer-statistics",)
    ways = {"plain": (), "logged": logged, "recomputed": (*logged, "--recompute-granularity", "full")}
    steps = {way: models.train(braid, tmp_path / way, *run, *flags)[0] for way, flags in ways.items()}
    expected = {"gate_decay": np.concatenate(decays).mean(), "state_norm": np.sqrt(np.mean(np.square(states)))}
    assert steps["logged"]["layers"] == {"decoder.layers.0": pytest.approx(expected, rel=1e-4)}
    assert steps["recomputed"]["layers"] == steps["logged"]["layers"]
    assert "layers" not in steps["plain"]
    assert read_tensors(tmp_path / "logged/iter_0000001") == read_tensors(tmp_path / "plain/iter_0000001")


def test_statistics_cost_one_state_a_row(braid, device):
    model = models.flags("GKM", *SIZES.split(), "--seq-length", 4096, "--micro-batch-size", 2, head=64)
    off, on = (braid.plan(*model, "--device", device, *more) for more in ((), ("--log-layer-statistics",)))
    assert 0 < on["peak_memory_bytes"] - off["peak_memory_bytes"] < 1e6
