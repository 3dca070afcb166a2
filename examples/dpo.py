"""Direct preference optimisation (Rafailov et al., 2023) with LoRA. The reference is the model without its adapters.

    python examples/dpo.py HuggingFaceTB/SmolLM2-135M-Instruct pairs.jsonl runs/dpo

Each line of the file is {"prompt": ..., "chosen": ..., "rejected": ...}, three texts.
"""

import argparse
import json
from pathlib import Path

import braid
import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("pairs", type=Path)
parser.add_argument("output", help="the adapter's directory")
parser.add_argument("--beta", type=float, default=0.1)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=8)
args = parser.parse_args()

model = braid.load(args.model, trainable=True, lora_rank=8, lr=args.lr, weight_decay=0)
pairs = [json.loads(line) for line in args.pairs.read_text(encoding="utf-8").splitlines() if line.strip()]


def conversation(pair: dict[str, str], answer: str) -> braid.Document:
    user, assistant = {"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair[answer]}
    return model.chat_document([user, assistant])


def answer_logprobs(documents: list[braid.Document], adapters: bool) -> np.ndarray:
    scores = model.score(documents, adapters=adapters)
    return np.array([(s.logprobs * np.asarray(d.loss_mask)).sum() for s, d in zip(scores, documents, strict=True)])


generator = np.random.default_rng(0)
for epoch in range(args.epochs):
    order = generator.permutation(len(pairs))
    for first in range(0, len(pairs), args.batch_size):
        batch = [pairs[i] for i in order[first : first + args.batch_size]]
        documents = [conversation(pair, answer) for answer in ("chosen", "rejected") for pair in batch]
        chosen, rejected = (answer_logprobs(documents, True) - answer_logprobs(documents, False)).reshape(2, -1)
        margins = args.beta * (chosen - rejected)

        # The loss is the mean of -log sigmoid(margin). Every learnt token of an answer has the same gradient.
        slopes = -args.beta * np.exp(-np.logaddexp(0, margins)) / len(batch)
        model.forward_backward(documents, d_logprobs=np.concatenate([slopes, -slopes]))
        model.step()
        loss, accuracy = np.logaddexp(0, -margins).mean(), (margins > 0).mean()
        print(json.dumps({"epoch": epoch + 1, "loss": float(loss), "accuracy": float(accuracy)}), flush=True)

model.save_adapter(args.output)
