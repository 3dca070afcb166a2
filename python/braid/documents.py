"""What goes into a model and what comes out. Entry t of a document's array is about its token t."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._library import InputError

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]


def as_ids(values: ArrayLike, name: str = "ids", rank: int = 1) -> Ids:
    array = np.asarray(values)
    if array.ndim != rank or (array.size > 0 and array.dtype.kind not in "iu"):
        raise InputError(f"{name} must be integers with {rank} axes, but is {array.dtype} of the shape {array.shape}.")
    ids = np.ascontiguousarray(array, np.int32)
    if not np.array_equal(ids, array):
        raise InputError(f"{name} holds an integer beyond 32 bits.")
    return ids


def by_token(values: ArrayLike, name: str, count: int, dtype: type) -> NDArray[Any]:
    """One number stands for every token."""
    array: NDArray[Any] = np.asarray(values, dtype)
    if array.shape not in ((), (count,)):
        raise InputError(f"{name} has the shape {array.shape}, but must have an entry for each of the {count} ids.")
    return np.ascontiguousarray(np.broadcast_to(array, (count,)))


@dataclass
class Document:
    """Token ids, and what a loss needs to know of them. Nothing predicts the first token, so it is never learnt."""

    ids: ArrayLike
    loss_mask: ArrayLike | None = None  # None: every token is learnt
    routed_experts: ArrayLike | None = None  # [tokens - 1, E layers, k], to replay; -1 leaves a choice to the router
    advantages: ArrayLike | None = None
    old_logprobs: ArrayLike | None = None  # before the first update on this document; None: the model's as it is
    sampler_logprobs: ArrayLike | None = None
    reference_logprobs: ArrayLike | None = None

    def __len__(self) -> int:
        return len(as_ids(self.ids))

    def extended(self, ids: ArrayLike, learnt: bool = False) -> "Document":
        """A copy with more tokens, such as a tool's answer. Its other arrays get zeros for them."""
        more, count = as_ids(ids), len(self)
        mask = by_token(True if self.loss_mask is None else self.loss_mask, "loss_mask", count, np.bool_)
        longer = Document(np.append(as_ids(self.ids), more), np.append(mask, np.full(len(more), learnt)))
        for name in FLOAT_FIELDS:
            if (values := getattr(self, name)) is not None:
                setattr(longer, name, np.pad(by_token(values, name, count, np.float32), (0, len(more))))
        if self.routed_experts is not None:
            routes = as_ids(self.routed_experts, "routed_experts", 3)
            longer.routed_experts = np.pad(routes, ((0, len(more)), (0, 0), (0, 0)), constant_values=-1)
        return longer


FLOAT_FIELDS = ("advantages", "old_logprobs", "sampler_logprobs", "reference_logprobs")


@dataclass(frozen=True)
class Completion:
    """One sample of a prompt."""

    prompt: Document
    ids: Ids  # those added, with the one that finished it
    logprobs: Floats  # of each of those
    text: str | None  # without an end token or a stop string; None if the model has no tokenizer
    finish: str  # "end", "stop" or "length"
    routed_experts: Ids | None  # with return_routed_experts: [prompt and added tokens - 1, E layers, k]

    def document(self, advantage: float | None = None) -> Document:
        """The prompt, then the added tokens as learnt ones, with their log-probabilities and routes."""
        whole = self.prompt.extended(self.ids, learnt=True)
        earlier = 0 if whole.sampler_logprobs is None else whole.sampler_logprobs
        logprobs = by_token(earlier, "sampler_logprobs", len(whole), np.float32).copy()
        logprobs[len(self.prompt) :] = self.logprobs
        return dataclasses.replace(
            whole,
            sampler_logprobs=logprobs,
            routed_experts=whole.routed_experts if self.routed_experts is None else self.routed_experts,
            advantages=whole.advantages if advantage is None else advantage,
        )


@dataclass(frozen=True)
class Scores:
    """A model's view of one document. The first token's entries are 0."""

    logprobs: Floats
    entropies: Floats  # of the prediction of each token
    routed_experts: Ids | None  # with return_routed_experts
