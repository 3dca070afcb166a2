"""A transformers model's log-probabilities, and braid's beside them."""

import pytest
import torch
from models import score


def logprobs_of(model, document):
    """Of the tokens from the second on, as a tensor that may take gradients."""
    ids = torch.tensor(document)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


@torch.no_grad()
def assert_braid_scores_as(peer, braid, folder, model_flags, documents):
    found, _ = score(braid, folder, model_flags, documents)
    for own, document in zip(found, documents, strict=True):
        assert own == pytest.approx(logprobs_of(peer, document).tolist(), abs=2e-4)
