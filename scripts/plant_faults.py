#!/usr/bin/env python3
"""Plants faults, one at a time, in a temporary copy of the checkout, and shows that the tests catch each one, and
`braid check` those in kernels. Run it with an interpreter that has pytest and NumPy; words choose faults by title.

    .deps/venv/bin/python scripts/plant_faults.py [WORD]...
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TINY_MODEL = (
    "--preset modern --hidden-size 32 --ffn-hidden-size 48 --moe-ffn-hidden-size 16 --num-attention-heads 2 "
    "--kv-channels 16 --linear-num-key-heads 2 --linear-num-value-heads 2 --linear-key-head-dim 16 "
    "--linear-value-head-dim 16 --seq-length 200 --threads 1 --device cpu --hybrid-layer-pattern"
)


@dataclass(frozen=True)
class Fault:
    title: str
    file: str
    right: str
    wrong: str
    test: str  # a program of tests/kernels, or a file of tests/cli
    cases: str  # BRAID_TEST_CASE for a program, -k for a file
    model: str = ""  # for `braid check`: a pattern and flags. Its weights are fresh, which hides the most.


FAULTS = [
    Fault(
        "the convolution reads across a document's border",
        "src/kernels/cpu/short_conv.c",
        "if (t >= document->start) return",
        "if (t >= 0) return",
        "test_scan_inputs",
        "short_conv",
        "G-",
    ),
    Fault(
        "attention's mask shows the next token",
        "src/kernels/cpu/attention_block.c",
        "(distance >= 0)",
        "(distance >= -1)",
        "test_attention",
        "window",
        "*-",
    ),
    Fault(
        "the window is one token too wide",
        "src/kernels/cpu/attention_block.c",
        "(distance < window)",
        "(distance <= window)",
        "test_attention",
        "window",
        "*- --window-size 4095,0",
    ),
    Fault(
        "decoding does not attend to the newest token",
        "src/kernels/cpu/cache_attention.c",
        "keys = source.past + 1 - first",
        "keys = source.past - first",
        "test_attention",
        "cache",
        "*-",
    ),
    Fault(
        "the scan's state does not decay between chunks",
        "src/kernels/cpu/scan.c",
        "if (walk->has_state) scan_decay_state(chunk, walk->state, walk->slice.width);",
        "",
        "test_scan",
        "lengths round two chunks",
        "G-",
    ),
    Fault(
        "the gradient of A_log takes softplus's slope for its value",
        "src/kernels/cpu/scan_gates.c",
        "-d_scaled * step.value",
        "-d_scaled * step.slope",
        "test_scan_inputs",
        "scan_gates",
        "G-",
    ),
    Fault(
        "a term of the norm's gradient lacks the gain",
        "src/kernels/cpu/rms.h",
        "vec_load_part(dy + j, left) * gain_load(gain, j, left);",
        "vec_load_part(dy + j, left);",
        "test_norm",
        "norm",
        "*-",
    ),
    Fault(
        "the router's gradient lacks its scale",
        "src/kernels/cpu/route.c",
        "op->d_weights + t * k, op->scale, k",
        "op->d_weights + t * k, 1, k",
        "test_router",
        "route",
        "*E --moe-router-topk-scaling-factor 2.5",
    ),
    Fault(
        "Mamba's norm ignores its groups",
        "src/layers/mamba.c",
        "inner / c->norm_groups",
        "inner",
        "test_golden.py",
        "fp32_scores and cpu and nemotron_h",
    ),
    Fault(
        "latent attention's shared key is not turned",
        "src/layers/mla.c",
        "turn(up, c, columns(s, down, c->kv_rank, c->rotary_dim), c->rotary_dim, batch)",
        "columns(s, down, c->kv_rank, c->rotary_dim)",
        "test_golden.py",
        "fp32_scores and cpu and deepseek_v3",
    ),
    Fault(
        "no gradient passes from the shared expert's gate to its input",
        "src/layers/moe.c",
        'linear(s, x, param(s, "gate_weight"',
        'linear(s, detached(s, x), param(s, "gate_weight"',
        "test_golden.py",
        "fp32_scores and cpu and qwen3_next",
    ),
]


class Copy:
    """The tracked files, built without CUDA."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for name in subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
        if (ROOT / ".deps").exists():
            (folder / ".deps").symlink_to(ROOT / ".deps")
        cache = "-DCMAKE_C_COMPILER_LAUNCHER=ccache" if shutil.which("ccache") else ""
        self.script(f"configure -DBRAID_MPI=OFF {cache}")

    def run(self, *command: str, **variables: str) -> subprocess.CompletedProcess[str]:
        settings = {"BRAID_BUILD": "build", "BRAID_CUDA": "OFF", "CCACHE_BASEDIR": str(self.folder)}
        environment = os.environ | settings | variables
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, check=False)

    def script(self, line: str) -> None:
        result = self.run("bash", "-c", f"source scripts/common.sh && {line}")
        if result.returncode != 0:
            sys.exit(f"{line} failed:\n{result.stderr[-4000:]}")

    def tests_pass(self, fault: Fault) -> bool:
        """Builds first. A test that cannot run at all is no verdict."""
        if fault.test.endswith(".py"):
            self.script("compile braid")
            result = self.run(sys.executable, "-m", "pytest", "-qx", f"tests/cli/{fault.test}", "-k", fault.cases)
            ran = result.returncode in (0, 1)
        else:
            self.script(f"compile braid {fault.test}")
            result = self.run(f"build/tests/{fault.test}", BRAID_TEST_BACKEND="cpu", BRAID_TEST_CASE=fault.cases)
            ran = "[ RUN      ]" in result.stdout
        if not ran:
            sys.exit(f"{fault.test} ran no case of '{fault.cases}':\n{result.stdout[-4000:]}{result.stderr[-4000:]}")
        return result.returncode == 0

    def failed_checks(self, fault: Fault) -> list[str]:
        if not fault.model:
            return []
        result = self.run("build/braid", "check", "--json", *f"{TINY_MODEL} {fault.model}".split())
        rows = [row for stage in json.loads(result.stdout)["stages"] for row in stage["checks"]]
        failed = list(dict.fromkeys(row["check"] for row in rows if not row["passed"]))
        if result.returncode != (1 if failed else 0):
            sys.exit(f"braid check exited with {result.returncode}, and its failures are {failed}.")
        return failed

    def catches(self, fault: Fault) -> bool:
        """Prints the fault's row of the table."""
        path = self.folder / fault.file
        healthy = path.read_text()
        if healthy.count(fault.right) != 1:
            sys.exit(f"{fault.file} must have '{fault.right}' exactly once.")
        path.write_text(healthy.replace(fault.right, fault.wrong))
        by_tests, by_check = not self.tests_pass(fault), self.failed_checks(fault)
        path.write_text(healthy)
        verdict = "; ".join(by_check) or ("MISSED" if fault.model else "")
        print(f"| {fault.title} | {fault.test if by_tests else 'MISSED'} | {verdict} |", flush=True)
        return by_tests and bool(by_check or not fault.model)


def main() -> None:
    faults = [fault for fault in FAULTS if all(word in fault.title for word in sys.argv[1:])]
    if not faults:
        sys.exit("no fault has those words in its title.")
    with tempfile.TemporaryDirectory(prefix="braid-faults-") as folder:
        copy = Copy(Path(folder))
        for fault in faults:
            if not copy.tests_pass(fault) or copy.failed_checks(fault):
                sys.exit(f"even without the fault '{fault.title}', {fault.test} or braid check fails.")
        print("| fault | caught by | and by these checks |\n| --- | --- | --- |")
        caught = [copy.catches(fault) for fault in faults]
    print(f"\n{sum(caught)} of {len(faults)} faults were caught.")
    sys.exit(0 if all(caught) else 1)


if __name__ == "__main__":
    main()
