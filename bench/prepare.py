"""Times `braid prepare` beside Hugging Face's `tokenizers`, on the same text and cores, and checks that the ids agree.

    python bench/prepare.py --input corpus.txt --tokenizer openai-community/gpt2

braid's time is that of the whole command: starting, loading the tokenizer, reading JSON, and writing both files.
The peer's is that of `encode_batch_fast` alone, on texts that are in memory already.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from program import new_parser
from tokenizers import Tokenizer

BATCH_DOCUMENTS = 1000


def cpu_seconds() -> float:
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def timed(work: Callable[[], None]) -> tuple[float, float]:
    """Seconds on the clock, and of the CPU."""
    wall, cpu = time.perf_counter(), cpu_seconds()
    work()
    return time.perf_counter() - wall, cpu_seconds() - cpu


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("--input", type=Path, required=True, help="a text file, which is cut into documents")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a tokenizer.json, or a hub name")
    parser.add_argument("--document-length", type=int, default=4000, help="in characters")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    os.environ |= {"RAYON_NUM_THREADS": str(arguments.threads), "TOKENIZERS_PARALLELISM": "true"}
    name = arguments.tokenizer
    path = name if Path(name).is_file() else hf_hub_download(name, "tokenizer.json")
    peer = Tokenizer.from_file(path)
    text, length = arguments.input.read_text("utf-8", "replace"), arguments.document_length
    documents = [text[start : start + length] for start in range(0, len(text), length)]
    batches = [documents[start : start + BATCH_DOCUMENTS] for start in range(0, len(documents), BATCH_DOCUMENTS)]

    def run_peer() -> None:
        for batch in batches:
            peer.encode_batch_fast(batch)

    with tempfile.TemporaryDirectory() as folder:
        lines = Path(folder) / "input.jsonl"
        lines.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
        command = [arguments.braid, "prepare", "--input", lines, "--output-prefix", f"{folder}/out"]
        command += ["--tokenizer-model", path, "--workers", str(arguments.threads)]

        def run_braid() -> None:
            subprocess.run(command, check=True, capture_output=True)

        rounds = [(timed(run_braid), timed(run_peer)) for _ in range(arguments.repeats)]
        found = np.fromfile(f"{folder}/out_text_document.bin", "<u2" if peer.get_vocab_size() < 65500 else "<i4")
    expected = np.concatenate([encoding.ids for batch in batches for encoding in peer.encode_batch_fast(batch)])
    if not np.array_equal(found, expected):
        raise SystemExit("the ids differ")

    megabytes = len(text.encode()) / 1e6
    print(f"{megabytes:.1f} MB, {len(found)} equal ids, {arguments.threads} threads, median of {arguments.repeats}")
    for kind, label in enumerate(("on the clock", "by CPU time")):
        ours, theirs = (megabytes / statistics.median(times[side][kind] for times in rounds) for side in (0, 1))
        print(f"{label}: braid {ours:.1f} MB/s, tokenizers {theirs:.1f} MB/s, ratio {ours / theirs:.1f}")


if __name__ == "__main__":
    main()
