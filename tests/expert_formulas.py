"""A model of E layers alone in float64, token by token, on weights under Megatron's names."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from mixer_formulas import rms, sigmoid, silu


def softmax(z):
    e = np.exp(z - z.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def top(values, count):
    return np.argsort(-values, kind="stable")[:count]


def swiglu(p, clamp=np.inf):
    gate, up = np.split(p, 2)
    return silu(np.minimum(gate, clamp)) * np.clip(up, -clamp, clamp)


def gelu(p):
    return p * (1 + np.array([math.erf(x / math.sqrt(2)) for x in p])) / 2


SCORES = {"softmax": softmax, "sigmoid": sigmoid, "sqrtsoftplus": lambda z: np.sqrt(np.logaddexp(0, z))}


@dataclass
class Router:
    k: int = 2
    score: str = "softmax"
    normalise: bool = True
    scale: float = 1
    groups: tuple = ()  # how many there are, how many are kept, and how many experts score one
    activation: object = swiglu

    def choose(self, z, bias):
        values = z if self.score == "softmax" and self.normalise else SCORES[self.score](z) + bias
        if self.groups:
            count, kept, scoring = self.groups
            worth = np.sort(values.reshape(count, -1))[:, -scoring:].sum(-1)
            values = np.where(np.isin(np.arange(len(z)) * count // len(z), top(worth, kept)), values, -np.inf)
        return top(values, self.k)

    def weights(self, z, chosen, hashed):
        s = SCORES[self.score](z)[chosen]
        normalise = self.score != "softmax" if hashed else self.normalise
        return self.scale * (s / s.sum() if normalise else s)

    def counts_and_shares(self, logits):
        s = SCORES[self.score](np.array(logits))
        p = s / s.sum(-1, keepdims=True)
        return np.bincount(np.concatenate([top(row, self.k) for row in p]), minlength=p.shape[1]), p

    def balance(self, logits, counts=None):
        own_counts, p = self.counts_and_shares(logits)
        return p.shape[1] / (self.k * len(p) ** 2) * (own_counts if counts is None else counts) @ p.sum(0)


def z_loss(logits):
    return np.mean(np.log(np.exp(logits).sum(-1)) ** 2)


class Run:
    """One document. `logits` and `chosen` have a list for each router, by its layer's name."""

    def __init__(self, tensors, router, ids, routes=None, depths=0):
        self.tensors, self.router = tensors, router
        self.logits, self.chosen = defaultdict(list), defaultdict(list)
        words = tensors["embedding.word_embeddings.weight"]
        h = self.norm("decoder.final_norm", self.layers("decoder.", words[ids], ids, routes))
        self.logprobs = [np.log(softmax(h @ words.T))[np.arange(len(ids) - 1), ids[1:]]]
        for depth in range(1, depths + 1):
            block = f"mtp.layers.{depth - 1}." if f"mtp.layers.{depth - 1}.enorm.weight" in tensors else "mtp.layers.0."
            ahead = self.norm(block + "enorm", words[(ids + [0] * depth)[depth:]])
            x = np.hstack([ahead, self.norm(block + "hnorm", h)]) @ tensors[block + "eh_proj.weight"].T
            h = self.norm(block + "final_layernorm", self.layers(block + "transformer_layer.", x, ids, None))
            self.logprobs.append(np.log(softmax(h @ words.T))[np.arange(len(ids) - depth - 1), ids[depth + 1 :]])

    def routes(self):
        """[token][decoder layer][k]"""
        return np.stack([chosen for name, chosen in self.chosen.items() if name.startswith("decoder")], 1).tolist()

    def norm(self, name, x):
        return rms(x) * self.tensors[name + ".weight"]

    def linear(self, name, x, expert=""):
        if f"{name}.weight{expert}" not in self.tensors:
            return x
        return self.tensors[f"{name}.weight{expert}"] @ x + self.tensors.get(f"{name}.bias{expert}", 0)

    def mlp(self, name, x, expert=""):
        inner = self.router.activation(self.linear(name + ".linear_fc1", x, expert))
        return self.linear(name + ".linear_fc2", inner, expert)

    def layers(self, prefix, x, ids, routes):
        index = 0
        while f"{prefix}layers.{index}.mlp.router.weight" in self.tensors:
            name = f"{prefix}layers.{index}"
            given = [routes[t][index] if routes and t < len(routes) else [-1] for t in range(len(x))]
            u = self.norm(name + ".pre_mlp_layernorm", x)
            x = x + np.array([self.mixture(name, *token) for token in zip(u, ids, given, strict=True)])
            index += 1
        return x

    def mixture(self, layer, u, token, given):
        mlp = layer + ".mlp."
        z, table = self.linear(mlp + "router", u), self.tensors.get(mlp + "router.tid2eid")
        if table is not None:
            given = table[token].astype(int)
        chosen = given if given[0] >= 0 else self.router.choose(z, self.tensors.get(mlp + "router.expert_bias", 0))
        self.logits[layer].append(z)
        self.chosen[layer].append(chosen)
        latent = self.linear(mlp + "fc1_latent_proj", u)
        outputs = [self.mlp(mlp + "experts", latent, expert) for expert in chosen]
        y = self.linear(mlp + "fc2_latent_proj", self.router.weights(z, chosen, table is not None) @ outputs)
        if mlp + "shared_experts.linear_fc1.weight" not in self.tensors:
            return y
        gate = self.tensors.get(mlp + "shared_experts.gate_weight")
        return y + (1 if gate is None else sigmoid(gate @ u)) * self.mlp(mlp + "shared_experts", u)


def auxiliary_terms(router, rows, micro_rows):
    """A router's losses over a step, by their metrics' names. `rows` has the logits of each row's real tokens."""
    terms, history, tokens = defaultdict(float), [], sum(map(len, rows))
    for first in range(0, len(rows), micro_rows):
        batch = rows[first : first + micro_rows]
        logits = np.concatenate(batch)
        share = len(logits) / tokens
        history.append(router.counts_and_shares(logits)[0])
        terms["load_balancing_loss"] += share * router.balance(logits)
        terms["global_load_balancing_loss"] += share * router.balance(logits, np.mean(history, 0))
        terms["seq_load_balancing_loss"] += sum(len(row) / tokens * router.balance(row) for row in batch)
        terms["z_loss"] += share * z_loss(logits)
    return terms
