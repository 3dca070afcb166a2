"""Checks that speed has not cost learning. Prints a JSON line for each model, and fails if one is outside 1%.

    python bench/learning.py --data-path texts/ --tokenizer-model HuggingFaceTB/SmolLM2-135M-Instruct

Each model trains twice on the GPU, from the same weights and on the same rows: in bf16, with the tuned kernels, and in
fp32, where scans run token by token and no product uses tensor cores. The measure is the mean loss of the last steps.
Flags that this script does not know go to `braid train`.
"""

import argparse
import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from program import metrics_of, new_parser

BOUND = 0.01
LAST_STEPS = 10

SHARED = """--preset modern --device cuda --hidden-size 256 --ffn-hidden-size 512 --seq-length 256 --global-batch-size 8
    --micro-batch-size 8 --lr 1e-3 --eval-iters 0 --log-interval 100
    --linear-num-key-heads 2 --linear-num-value-heads 2 --linear-key-head-dim 128 --linear-value-head-dim 128"""

MODELS = {
    "KDA + MLA + MoE": """--hybrid-layer-pattern K-KE+E --num-attention-heads 2 --qk-head-dim 128
        --qk-pos-emb-head-dim 64 --v-head-dim 128 --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 256""",
    "GDN + Mamba-2": "--hybrid-layer-pattern G-M-G- --mamba-head-dim 64 --mamba-state-dim 128",
}
PRECISIONS = ("bf16", "fp32")


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    parser = new_parser(__doc__)
    parser.add_argument("--data-path", required=True, help="real text")
    parser.add_argument("--steps", type=int, default=200)
    return parser.parse_known_args()


def losses_of(options: argparse.Namespace, extra: list[str], model: str, precision: str) -> list[float]:
    """The seed draws the same fp32 master weights at both precisions."""
    command = [str(options.braid), "train", *SHARED.split(), *MODELS[model].split(), f"--{precision}"]
    command += ["--data-path", options.data_path, "--train-iters", str(options.steps), *extra]
    return [step["lm_loss"] for step in metrics_of(*command)]


def main() -> int:
    options, extra = parse_options()
    with ThreadPoolExecutor(len(MODELS) * len(PRECISIONS)) as pool:
        runs = {(m, p): pool.submit(losses_of, options, extra, m, p) for m in MODELS for p in PRECISIONS}
    passed = True
    for model in MODELS:
        first = {p: round(runs[model, p].result()[0], 4) for p in PRECISIONS}
        last = {p: round(statistics.mean(runs[model, p].result()[-LAST_STEPS:]), 4) for p in PRECISIONS}
        difference = last["bf16"] / last["fp32"] - 1
        passed &= abs(difference) <= BOUND
        print(json.dumps({"model": model, "first_loss": first, "last_loss": last, "difference": round(difference, 5)}))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
