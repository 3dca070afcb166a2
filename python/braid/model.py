"""A model in memory: its tokenizer, sampling, scoring, and the pieces of a training loop."""

import ctypes as c
import json
import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._library import InputError, Option, RawDocument, Tokens, c_string, call, flags_of, library
from .documents import FLOAT_FIELDS, Completion, Document, Floats, Ids, Scores, as_ids, by_token

Messages = Sequence[Mapping[str, Any]]
Input = str | Document | ArrayLike
Arrays = dict[str, NDArray[Any]]


def _copied(address: int | None, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    array: NDArray[Any] = np.empty(shape, dtype)
    if address:
        c.memmove(array.ctypes.data, address, array.nbytes)
    return array


def _raw_documents(documents: list[Arrays]) -> "c.Array[RawDocument]":
    """Valid as long as the arrays are."""
    raw = [RawDocument(count=len(d["ids"]), **{name: a.ctypes.data for name, a in d.items()}) for d in documents]
    return (RawDocument * len(raw))(*raw)


def _listed(inputs: Iterable[Input]) -> list[Input]:
    if isinstance(inputs, str | Document):
        raise InputError("pass a list of texts, id arrays or Documents, even if there is only one.")
    return list(inputs)


def load(model: str | os.PathLike[str] | None = None, *, trainable: bool = False, **options: Option) -> "Model":
    """Loads what `--model` takes, or without it makes a fresh model. The keywords are those of docs/flags.md, with
    underscores. A trainable model has gradients and an optimiser."""
    flags = flags_of({"model": model, **options})
    rate = options.get("lr")
    return Model(call("braid_open", flags.words, flags.count, trainable), None if rate is None else float(str(rate)))


class Model:
    """Made by `load`. Calls from several threads take turns."""

    def __init__(self, handle: int, lr: float | None) -> None:
        self._handle, self._lr, self._lock = handle, lr, threading.RLock()
        self._release = weakref.finalize(self, library().braid_close, handle)
        self._release.atexit = False
        self.vocabulary_size: int = library().braid_vocabulary_size(handle)
        place = library().braid_rank()
        self.rank: int = place.rank
        self.ranks: int = place.ranks
        routes = library().braid_routes(handle)
        self._route_shape = (routes.layers, routes.top_k)

    def close(self) -> None:
        """Frees the model's memory now."""
        with self._lock:
            self._release()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, name: str, *arguments: object) -> Any:
        """Whoever reads results that the model owns holds the lock until they are copied."""
        with self._lock:
            if not self._release.alive:
                raise InputError("this model is closed.")
            return call(name, self._handle, *arguments)

    def encode(self, text: str, add_special_tokens: bool = True) -> Ids:
        data, tokens = text.encode(), Tokens()
        with self._lock:
            self._call("braid_encode" if add_special_tokens else "braid_encode_bare", data, len(data), c.byref(tokens))
            return _copied(tokens.ids, (tokens.count,), np.int32)

    def decode(self, ids: ArrayLike) -> str:
        array, size = as_ids(ids), c.c_size_t()
        with self._lock:
            text = self._call("braid_decode", array.ctypes.data, len(array), c.byref(size))
            return c.string_at(text, size.value).decode()

    def _encode_chat(self, record: dict[str, Any], whole: bool) -> Document:
        tokens, mask = Tokens(), c.c_void_p()
        with self._lock:
            text = json.dumps(record).encode()
            self._call("braid_encode_chat", text, c.byref(tokens), c.byref(mask) if whole else None)
            shape = (tokens.count,)
            return Document(_copied(tokens.ids, shape, np.int32), _copied(mask.value, shape, np.bool_))

    def chat_prompt(self, messages: Messages, tools: Messages | None = None, **variables: Any) -> Ids:
        """The ids of the messages under the model's chat template, with the generation prompt."""
        record = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
        return as_ids(self._encode_chat(record, whole=False).ids)

    def chat_document(self, messages: Messages, tools: Messages | None = None, **variables: Any) -> Document:
        """A whole conversation, of which the assistant's tokens are learnt."""
        return self._encode_chat({"messages": messages, "tools": tools, "chat_template_kwargs": variables}, whole=True)

    def _document(self, item: Input, learnt: bool | None = None) -> Document:
        if isinstance(item, Document):
            return item
        return Document(self.encode(item) if isinstance(item, str) else as_ids(item), learnt)

    def sample(self, prompts: Iterable[Input], n: int = 1, **options: Option) -> list[Completion]:
        """Continues each prompt `n` times; the results are in the prompts' order. Without `seed`, calls differ."""
        documents = [self._document(prompt, learnt=False) for prompt in _listed(prompts)]
        ids = [as_ids(document.ids) for document in documents]
        raw = (Tokens * len(ids))(*(Tokens(array.ctypes.data, None, len(array)) for array in ids))
        completions = []
        with self._lock:
            results = self._call("braid_sample", raw, len(ids), n, c.byref(flags_of(options)))
            for index, result in enumerate(results[: len(ids) * n]):
                count, routes = result.tokens.count, result.routed_experts
                route_shape = (len(ids[index // n]) + count - 1, *self._route_shape)
                completion = Completion(
                    prompt=documents[index // n],
                    ids=_copied(result.tokens.ids, (count,), np.int32),
                    logprobs=_copied(result.tokens.logprobs, (count,), np.float32),
                    text=c.string_at(result.text, result.text_size).decode() if result.text else None,
                    finish=result.finish.decode(),
                    routed_experts=_copied(routes, route_shape, np.int32) if routes else None,
                )
                completions.append(completion)
        return completions

    def _arrays(self, item: Input) -> Arrays:
        """By their names in a braid_document."""
        document = self._document(item)
        arrays: Arrays = {"ids": as_ids(document.ids)}
        count = len(arrays["ids"])
        for name in ("loss_mask", *FLOAT_FIELDS):
            if (values := getattr(document, name)) is not None:
                arrays[name] = by_token(values, name, count, np.bool_ if name == "loss_mask" else np.float32)
        if document.routed_experts is not None:
            routes = arrays["routed_experts"] = as_ids(document.routed_experts, "routed_experts", 3)
            if routes.shape[1:] != self._route_shape or len(routes) not in (count - 1, count):
                wanted = (count - 1, *self._route_shape)
                raise InputError(f"routed_experts has the shape {routes.shape}, but must have {wanted}.")
        return arrays

    def score(
        self,
        documents: Iterable[Input],
        *,
        adapters: bool = True,
        return_routed_experts: bool = False,
        **options: Option,
    ) -> list[Scores]:
        """Each token's log-probability and entropy. `adapters=False` scores with the model under its adapters."""
        batch = [self._arrays(item) for item in _listed(documents)]
        for arrays in batch:
            count = len(arrays["ids"])
            arrays["logprobs"], arrays["entropies"] = np.zeros((2, count), np.float32)
            if return_routed_experts:
                arrays["chosen_experts"] = np.zeros((max(count - 1, 0), *self._route_shape), np.int32)
        self._call("braid_score_documents", _raw_documents(batch), len(batch), not adapters, c.byref(flags_of(options)))
        return [Scores(arrays["logprobs"], arrays["entropies"], arrays.get("chosen_experts")) for arrays in batch]

    def forward_backward(
        self,
        documents: Iterable[Input],
        loss: str | None = None,
        *,
        d_logprobs: Sequence[ArrayLike] | Floats | None = None,
        d_entropies: Sequence[ArrayLike] | Floats | None = None,
        weight: float = 1.0,
        **options: Option,
    ) -> dict[str, float]:
        """Adds `weight` times a loss's gradient to the model's, and returns the metrics. The loss is "cross_entropy"
        (the default), "grpo" or "gspo"; or the caller's own, as its gradient for each document's learnt tokens."""
        batch = [self._arrays(item) for item in _listed(documents)]
        own = {"d_logprobs": d_logprobs, "d_entropies": d_entropies}
        given = {name: gradients for name, gradients in own.items() if gradients is not None}
        if given and loss is not None:
            raise InputError(f"pass either a loss or {' and '.join(given)}, not both.")
        for name, gradients in given.items():
            if len(gradients) != len(batch):
                raise InputError(f"{name} has {len(gradients)} entries, but there are {len(batch)} documents.")
            for arrays, values in zip(batch, gradients, strict=True):
                arrays[name] = by_token(values, name, len(arrays["ids"]), np.float32)
        named, flags = None if given else c_string(loss or "cross_entropy"), c.byref(flags_of(options))
        line = self._call("braid_forward_backward", _raw_documents(batch), len(batch), named, weight, flags)
        return {name: float("nan") if value is None else value for name, value in json.loads(line).items()}

    def step(self, lr: float | None = None) -> float:
        """Updates the weights and clears the gradients. Returns their norm before clipping; if that is not finite, the
        weights stay as they were."""
        lr = self._lr if lr is None else lr
        if lr is None:
            raise InputError("step needs a learning rate.\nPass lr here, or to load.")
        norm = c.c_double()
        self._call("braid_step", lr, c.byref(norm))
        return norm.value

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Writes a Hugging Face directory, with any adapters merged. It must be new or empty."""
        self._call("braid_export", c_string(directory))

    def save_adapter(self, directory: str | os.PathLike[str]) -> None:
        """Writes the adapters alone, in PEFT's format."""
        self._call("braid_export_adapter", c_string(directory))
