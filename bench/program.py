"""What the benchmarks that run braid share."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
CONFIGS = sorted(path.name for path in (BENCH / "configs").iterdir())
BRAID = BENCH.parent / os.environ.get("BRAID_BUILD", "build") / "braid"


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--braid", type=Path, default=BRAID, help="the program")
    return parser


def metrics_of(*command: object) -> list[dict[str, Any]]:
    """Runs `braid train` or `braid rl`. If that fails, it has said why, and the script ends with its status."""
    with tempfile.NamedTemporaryFile("r") as metrics:
        if status := subprocess.run([*map(str, command), "--metrics-file", metrics.name]).returncode:
            sys.exit(status)
        return [json.loads(line) for line in metrics]
