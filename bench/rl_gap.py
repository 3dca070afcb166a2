"""Measures how far the sampler's log-probabilities are from the trainer's, with and without routing replay.

    python bench/rl_gap.py texts/foldoc.txt.gz --tokenizer-model HuggingFaceTB/SmolLM2-135M-Instruct

It trains a hybrid with experts on the text, and then runs one rollout of `braid rl` on lines of that text for each
setting. It prints a JSON line for each. Flags that this script does not know go to `braid train`; with --model there is
no training.
"""

import argparse
import gzip
import json
import shlex
import tempfile
from pathlib import Path

from program import metrics_of, new_parser

HYBRID = """--preset modern --hybrid-layer-pattern MEM*EMEM*E --hidden-size 512 --num-attention-heads 8
--mamba-state-dim 128 --num-experts 16 --moe-router-topk 4 --moe-ffn-hidden-size 256
--moe-shared-expert-intermediate-size 512 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
--seq-length 1024 --micro-batch-size 16 --global-batch-size 16 --train-iters 150 --eval-iters 0 --split 100,0,0"""
ROLLOUT = """--reward exact --num-rollout 1 --lr 0 --rollout-batch-size 32 --n-samples-per-prompt 4
--rollout-max-response-len 300"""
PROMPTS, PROMPT_CHARACTERS = 32, 400


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    parser = new_parser(__doc__)
    parser.add_argument("text", type=Path, help="plain or gzipped")
    parser.add_argument("--model", help="a trained model to measure")
    parser.add_argument("--rl-flags", action="append", help="more flags for `braid rl`; each use is a setting")
    return parser.parse_known_args()


def write_prompts(text_path: Path, path: Path) -> None:
    raw = text_path.read_bytes()
    text = (gzip.decompress(raw) if text_path.suffix == ".gz" else raw).decode(errors="replace")
    starts = range(0, len(text) - PROMPT_CHARACTERS, len(text) // PROMPTS)
    path.write_text(
        "".join(json.dumps({"prompt": text[i : i + PROMPT_CHARACTERS], "label": ""}) + "\n" for i in starts)
    )


def main() -> None:
    options, extra = parse_options()
    with tempfile.TemporaryDirectory() as name:
        model, prompts = options.model or f"{name}/run/hf", Path(name) / "prompts.jsonl"
        if not options.model:
            train = ("train", *HYBRID.split(), "--data-path", options.text, *extra, "--save", f"{name}/run")
            print(json.dumps({"lm_loss": metrics_of(options.braid, *train)[-1]["lm_loss"]}))
        write_prompts(options.text, prompts)
        rollout = ("rl", "--model", model, "--prompt-data", prompts, *ROLLOUT.split())
        for flags in options.rl_flags or ["", "--use-rollout-routing-replay"]:
            line = metrics_of(options.braid, *rollout, *shlex.split(flags))[-1]
            keys = ("entropy", "logprob_gap_mean", "logprob_gap_max", "response_length", "sampled_tokens_per_second")
            print(json.dumps({"flags": flags} | {key: line[key] for key in keys}), flush=True)


if __name__ == "__main__":
    main()
