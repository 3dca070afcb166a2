"""The mixers' formulas in float64, token by token, on weights under Megatron's names and in its order of rows."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def rms(x, eps=1e-5):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


def unit(x):
    return x / np.sqrt(np.sum(x * x, -1, keepdims=True) + 1e-6)


def by_head(x, heads):
    return x.reshape(len(x), heads, -1)


def cut(x, *sizes):
    """Runs of the last axis with these sizes, and then the rest."""
    return np.split(x, np.cumsum(sizes), -1)


def turn(x, frequencies, interleaved, magnitude=1.0):
    """The rotary embedding of the first channels of x: [tokens, heads, channels]."""
    pairs = np.arange(len(frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    angles = np.arange(len(x))[:, None, None] * frequencies
    turned = (x[..., first] + 1j * x[..., second]) * magnitude * np.exp(1j * angles)
    y = x.copy()
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


def plain_frequencies(channels, base=10000.0):
    return base ** (-np.arange(0, channels, 2) / channels)


def yarn_frequencies(channels, factor, length, base=10000.0):
    fast, slow = (channels * np.log(length / (2 * np.pi * turns)) / (2 * np.log(base)) for turns in (32, 1))
    low, high = max(np.floor(fast), 0), min(np.ceil(slow), channels - 1)
    slowed = np.clip((np.arange(channels // 2) - low) / (high - low), 0, 1)
    return plain_frequencies(channels, base) * (1 - slowed + slowed / factor)


def attend(q, k, v, scale, window=np.inf, sinks=-np.inf):
    """Each argument is [tokens, heads, channels]."""
    distance = np.arange(len(q))[:, None] - np.arange(len(q))
    weights = np.exp(scale * np.einsum("thc,jhc->htj", q, k)) * ((distance >= 0) & (distance < window))
    weights /= weights.sum(-1, keepdims=True) + np.exp(np.reshape(sinks, (-1, 1, 1)))
    return np.einsum("htj,jhc->thc", weights, v)


class Weights:
    """The tensors whose names start with `prefix`."""

    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    def __getitem__(self, name):
        return self.tensors[self.prefix + name]

    def get(self, name, default=None):
        return self.tensors.get(self.prefix + name, default)

    def under(self, name):
        return Weights(self.tensors, f"{self.prefix}{name}.")

    def linear(self, name, x):
        return x @ self[f"{name}.weight"].T + self.get(f"{name}.bias", 0)

    def norm(self, prefix, x, eps=1e-5):
        """LayerNorm if there is a bias, RMSNorm if only a weight, and else nothing."""
        if self.get(f"{prefix}weight") is None:
            return x
        if self.get(f"{prefix}bias") is not None:
            x = x - x.mean(-1, keepdims=True)
        return rms(x, eps) * self[f"{prefix}weight"] + self.get(f"{prefix}bias", 0)

    def convolve(self, x):
        taps = self["conv1d.weight"][:, 0].T
        padded = np.pad(x, ((len(taps) - 1, 0), (0, 0)))
        return silu(sum(tap * padded[j : j + len(x)] for j, tap in enumerate(taps)) + self.get("conv1d.bias", 0))


def mamba(layer, x, groups, norm_groups=None, limits=(0, np.inf), eps=1e-5):
    w = layer.under("mixer")
    heads, inner = len(w["D"]), len(w["norm.weight"])
    z, xbc, dt = cut(w.linear("in_proj", w.norm("in_proj.layer_norm_", x)), inner, len(w["conv1d.weight"]))
    v, bc = cut(w.convolve(xbc), inner)
    v = by_head(v, heads)
    b, c = (np.repeat(by_head(half, groups), heads // groups, 1) for half in np.split(bc, 2, -1))
    step = np.clip(np.logaddexp(0, dt + w["dt_bias"]), *limits)[..., None, None]
    state, y = 0, []
    for t in range(len(x)):
        state = np.exp(-np.exp(w["A_log"])[:, None, None] * step[t]) * state
        state = state + step[t] * b[t][:, :, None] * v[t][:, None]
        y.append(np.einsum("hn,hnp->hp", c[t], state) + w["D"][:, None] * v[t])
    gated = by_head(np.reshape(y, z.shape) * silu(z), norm_groups or groups)
    return w.linear("out_proj", rms(gated, eps).reshape(z.shape) * w["norm.weight"])


def kda(layer, x, bound=None):
    w, u = layer.under("self_attention"), layer.norm("input_layernorm.", x)
    heads, size = len(w["A_log"]), len(w["dt_bias"])
    qkv, decay, z = cut(w.linear("in_proj", u), 3 * size, size)
    if z.size == 0:
        decay, z = (w.linear(f"{gate}_b_proj", w.linear(f"{gate}_a_proj", u)) for gate in "fg")
    q, k, v = (by_head(part, heads) for part in np.split(w.convolve(qkv), 3, -1))
    q, k, beta = unit(q) / np.sqrt(size / heads), unit(k), sigmoid(w.linear("beta_proj", u))
    rate, decay = np.exp(w["A_log"])[:, None], by_head(decay + w["dt_bias"], heads)
    log_decay = bound * sigmoid(rate * decay) if bound else -rate * np.logaddexp(0, decay)
    state, o = np.zeros((heads, size // heads, size // heads)), []
    for t in range(len(x)):
        state = np.exp(log_decay[t])[:, :, None] * state
        update = beta[t][:, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t][:, :, None] * update[:, None]
        o.append(np.einsum("hk,hkv->hv", q[t], state))
    return w.linear("out_proj", w.norm("out_norm.", np.array(o)).reshape(z.shape) * sigmoid(z))


def attention(layer, x, groups, window=np.inf, sink=-np.inf, base=10000.0, value_scale=1.0, heads=4, size=8):
    w = layer.under("self_attention")
    shared, value_size = heads // groups, w["linear_proj.weight"].shape[1] // heads
    fused = by_head(w.linear("linear_qkv", w.norm("linear_qkv.layer_norm_", x)), groups)
    q, gate, k, v = np.split(fused, [shared * size, -size - value_size, -value_size], -1)
    q = turn(w.norm("q_layernorm.", by_head(q, heads)), plain_frequencies(size, base), False)
    k = turn(w.norm("k_layernorm.", k), plain_frequencies(size, base), False)
    k, v = np.repeat(k, shared, 1), np.repeat(v, shared, 1) * value_scale
    o = attend(q, k, v, size**-0.5, window, w.get("core_attention.softmax_offset", sink)).reshape(len(x), -1)
    return w.linear("linear_proj", o * sigmoid(gate.reshape(o.shape)) if gate.size else o)


def mla(layer, x, frequencies, interleaved=True, magnitude=1.0, sharpness=1.0, eps=1e-5, heads=4, plain=8):
    w, u = layer.under("self_attention"), layer.norm("input_layernorm.", x)
    if w.get("linear_q_proj.weight") is None:
        q = w.linear("linear_q_up_proj", w.norm("linear_q_up_proj.layer_norm_", w.linear("linear_q_down_proj", u), eps))
    else:
        q = w.linear("linear_q_proj", u)
    q_plain, q_rotary = cut(by_head(q, heads), plain)
    latent, k_rotary = cut(w.linear("linear_kv_down_proj", u), w["linear_kv_up_proj.weight"].shape[1])
    kv = w.linear("linear_kv_up_proj", w.norm("linear_kv_up_proj.layer_norm_", latent, eps))
    k_plain, v = cut(by_head(kv, heads), plain)
    q = np.concatenate([q_plain, turn(q_rotary, frequencies, interleaved, magnitude)], -1)
    k = np.concatenate([k_plain, np.repeat(turn(k_rotary[:, None], frequencies, interleaved, magnitude), heads, 1)], -1)
    o = attend(q, k, v, sharpness / np.sqrt(q.shape[-1]))
    if w.get("linear_gate.weight") is not None:
        o = o * by_head(sigmoid(w.linear("linear_gate", u)), heads)
    return w.linear("linear_proj", o.reshape(len(x), -1))


def logprobs(tensors, mixers, ids):
    """Of tokens 1 to n - 1, under a model with tied embeddings and these layers."""
    w, words = Weights(tensors, "decoder."), tensors["embedding.word_embeddings.weight"]
    x = words[ids[:-1]]
    for index, mixer in enumerate(mixers):
        x = x + mixer(w.under(f"layers.{index}"), x)
    logits = w.norm("final_norm.", x) @ words.T
    return logits[np.arange(len(x)), ids[1:]] - np.log(np.exp(logits).sum(-1))
