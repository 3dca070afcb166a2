"""Times decoding steps of `braid generate`, and with --peer those of transformers' `generate`. Prints JSON lines.

    python bench/decode.py qwen3.5-0.8b --peer

The models are in bench/configs, with fresh weights, in bf16 on a GPU. Every sequence has its own random prompt, and is
sampled at temperature 1. A step's time is the mean between tokens as they reach the caller, so it has the host's part
too. Flags that this script does not know go to `braid generate`. --peer needs torch and transformers.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from typing import Any

from program import BENCH, CONFIGS, new_parser

UNTIMED_TOKENS = 8


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    parser = new_parser(__doc__)
    parser.add_argument("config", choices=CONFIGS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--prompt-length", type=int, nargs="+", default=[512], help="one run for each")
    parser.add_argument("--steps", type=int, default=128, help=f"timed steps, after {UNTIMED_TOKENS} that are not")
    parser.add_argument("--gb-per-s", type=float, default=3000, help="the memory's speed, as measured on an H100")
    parser.add_argument("--peer", action="store_true", help="also time transformers")
    parser.add_argument("--peer-steps", type=int, default=16, help="its timed steps")
    options, extra = parser.parse_known_args()
    if min(options.batch_size, options.steps, options.peer_steps, options.gb_per_s, *options.prompt_length) <= 0:
        parser.error("--batch-size, --prompt-length, --steps, --peer-steps and --gb-per-s must be above 0")
    options.path = BENCH / "configs" / options.config / "config.json"
    options.sizes = json.loads(options.path.read_text())
    return options, extra


def step_seconds(arrivals: list[float], steps: int) -> float:
    return (arrivals[UNTIMED_TOKENS + steps] - arrivals[UNTIMED_TOKENS]) / steps


def time_braid(options: argparse.Namespace, prompts: list[list[int]], extra: list[str]) -> float:
    """With this tokenizer, braid prints the first sequence's ids as they come, with spaces between them."""
    tokens = UNTIMED_TOKENS + options.steps + 3  # the last ones' times would include the printing of the others
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.writelines(json.dumps({"input_ids": prompt}) + "\n" for prompt in prompts)
        file.flush()
        command = [str(options.braid), "generate", "--model", str(options.path), "--device", options.device]
        command += ["--data-path", file.name, "--max-batch-size", str(len(prompts)), "--max-new-tokens", str(tokens)]
        command += ["--ignore-eos", "--temperature", "1", *extra]
        command += ["--tokenizer-type", "NullTokenizer", "--vocab-size", str(options.sizes["vocab_size"])]
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
            assert process.stdout
            arrivals: list[float] = []
            while text := process.stdout.read(1 << 16):
                arrivals += [time.perf_counter()] * text.count(b" ")
    if process.returncode != 0:
        sys.exit(process.returncode)
    return step_seconds(arrivals, options.steps)


def time_peer(options: argparse.Namespace, prompts: list[list[int]]) -> float:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    arrivals: list[float] = []

    class Clock:
        """A streamer. It is given the prompts, and then each step's tokens once they are on the host."""

        def put(self, _: Any) -> None:
            arrivals.append(time.perf_counter())

        def end(self) -> None:
            pass

    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    with torch.device(options.device):
        model: Any = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.path.parent), dtype=dtype)
    ids = torch.tensor(prompts, device=options.device)
    sampling = {
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": UNTIMED_TOKENS + options.peer_steps,
        "eos_token_id": None,
    }
    model.eval().generate(ids, attention_mask=torch.ones_like(ids), streamer=Clock(), **sampling)
    return step_seconds(arrivals, options.peer_steps)


def step_bytes(options: argparse.Namespace, context: float) -> float:
    """What a step of a Qwen3.5 model must move: 16-bit weights and KV, and fp32 recurrent state in and out."""
    command = [str(options.braid), "plan", "--model", str(options.path), "--json"]
    weights = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["parameters"]
    config = options.sizes
    state = config["linear_num_value_heads"] * config["linear_key_head_dim"] * config["linear_value_head_dim"]
    keys_and_values = 2 * config["num_key_value_heads"] * config["head_dim"] * context
    layers = config["layer_types"]
    a_sequence = layers.count("linear_attention") * state * 8 + layers.count("full_attention") * keys_and_values * 2
    return float(2 * weights + options.batch_size * a_sequence)


def measure(options: argparse.Namespace, prompt_length: int, extra: list[str]) -> dict[str, Any]:
    draws = random.Random(prompt_length)
    prompts = [draws.choices(range(options.sizes["vocab_size"]), k=prompt_length) for _ in range(options.batch_size)]

    def speed(seconds: float) -> dict[str, float]:
        return {"ms_a_step": round(seconds * 1e3, 3), "tokens_per_second": round(options.batch_size / seconds)}

    seconds = time_braid(options, prompts, extra)
    record = {"config": options.config, "batch_size": options.batch_size, "prompt_length": prompt_length}
    record["braid"] = speed(seconds)
    if options.device == "cuda" and options.sizes["model_type"] == "qwen3_5_text":
        moved = step_bytes(options, prompt_length + UNTIMED_TOKENS + options.steps / 2)
        bound = moved / (options.gb_per_s * 1e9)
        record |= {"gb_a_step": round(moved / 1e9, 3), "bound": speed(bound), "of_bound": round(bound / seconds, 3)}
    if options.peer:
        peer_seconds = time_peer(options, prompts)
        record |= {"peer": speed(peer_seconds), "ratio": round(peer_seconds / seconds, 2)}
    return record


def main() -> None:
    options, extra = parse_options()
    for prompt_length in options.prompt_length:
        print(json.dumps(measure(options, prompt_length, extra)), flush=True)


if __name__ == "__main__":
    main()
