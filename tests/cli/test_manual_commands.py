"""Runs the manual's commands from the pages' own text, a page at a time, in a folder that looks like a checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import BUILD, ROOT, launcher
from files import write_lines

GUIDES = ["README.md", *sorted(f"docs/guides/{page.name}" for page in (ROOT / "docs/guides").glob("*.md"))]
# Every other page under docs/ that has commands is run, but for these: C to build, and benchmarks that take minutes.
NOT_RUN = ["docs/extending.md", "docs/performance.md"]

# A path that exists wins over a hub name, so one tiny model stands in for all of these.
RELEASED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "Qwen3.5-0.8B"]

BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)
AS_SHELL = {
    "sh": "{}",
    "c": "cat > example.c <<'END'\n{}END\n",
    "python": f"'{sys.executable}' - <<'END'\n{{}}END\n",
}

# Of a repeated flag the last counts, so the page's own flags are all parsed, and these then make the run small.
SMALL_BRAID = f"""#!/usr/bin/env bash
small=()
case $1 in
    train)
        [[ $* == *--epochs* ]] && small+=(--epochs 1) || small+=(--train-iters 2)
        [[ $* == *"--model "* ]] || small+=(--seq-length 16 --eval-iters 1)
        [[ $* != *--exit-interval* ]] || small+=(--exit-interval 1) ;;
    rl) small=(--num-rollout 2 --rollout-batch-size 2 --n-samples-per-prompt 2) ;;
    generate) small=(--max-new-tokens 4) ;;
esac
exec '{BUILD / "braid"}' "$@" "${{small[@]}}"
"""


def script_of(page):
    blocks = BLOCK.findall((ROOT / page).read_text())
    return "".join(AS_SHELL[kind].format(text) for skipped, kind, text in blocks if kind in AS_SHELL and not skipped)


PAGES = sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))
REFERENCES = [page for page in PAGES if page not in NOT_RUN and script_of(page)]


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture(scope="module")
def tiny_run(braid, tmp_path_factory):
    """A llama on bytes, with a chat template."""
    run = tmp_path_factory.mktemp("tiny")
    model = ("--preset", "modern", "--hybrid-layer-pattern", "*-", "--hidden-size", 32, "--seq-length", 256)
    data = ("--data-path", "examples/chats.jsonl", "--chat-template", "examples/chat_template.jinja")
    braid("train", *model, *data, "--train-iters", 1, "--global-batch-size", 1, "--device", "cpu", "--save", run)
    return run


@pytest.fixture
def checkout(tmp_path, tiny_run):
    """As scripts/demo and scripts/build leave it. Here the scripts do nothing, since the tests run after them."""
    for folder in ("docs", "examples", "include"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for script in filter(lambda path: os.access(path, os.X_OK), (ROOT / "scripts").iterdir()):
        write_program(tmp_path / "scripts" / script.name, "#!/bin/sh\n")
    write_program(tmp_path / "build/braid", SMALL_BRAID)
    for library in BUILD.glob("libbraid.so*"):
        (tmp_path / "build" / library.name).symlink_to(library)
    (tmp_path / ".deps/text").mkdir(parents=True)
    shutil.copy(ROOT / "LICENSE", tmp_path / ".deps/text/demo.txt")
    for name in RELEASED:
        shutil.copytree(tiny_run / "hf", tmp_path / name)
    return tmp_path


def run_in(checkout, script):
    assert script
    if "mpirun" in script:
        launcher(2)  # skips without MPI
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": str(checkout / "cache"),
        "PYTHONPATH": str(ROOT / "python"),
        "BRAID_LIBRARY": str(BUILD / "libbraid.so"),
        "CUDA_VISIBLE_DEVICES": "",  # ranks cannot share a GPU as they are
        "OMP_WAIT_POLICY": "passive",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_pml": "ob1",
    }
    command = ["bash", "-euxo", "pipefail", "-c", script]
    result = subprocess.run(command, cwd=checkout, env=environment, input=b"", capture_output=True, timeout=600)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_needs_nothing_but_the_checkout(checkout, page):
    run_in(checkout, script_of(page))


@pytest.mark.parametrize("page", REFERENCES)
def test_a_references_examples_run_on_a_users_files(braid, checkout, tiny_run, page):
    shutil.copytree(checkout / ".deps/text", checkout / "texts")
    for name in ("first", "second", "gdn", "kda"):
        shutil.copytree(tiny_run, checkout / "runs" / name)
    (checkout / "run.yaml").write_text("preset: modern\nhybrid-layer-pattern: G-\nmock-data: true\n")
    write_lines(checkout / "held-out.jsonl", [{"text": "A compiler"}])
    write_lines(checkout / "prompts.jsonl", [{"prompt": "A compiler"}])
    braid("convert", "--model", tiny_run, "--output", checkout / "checkpoints", "--to", "megatron")
    run_in(checkout, "export PATH=$PWD/build:$PATH\n" + script_of(page))


@pytest.mark.parametrize(
    "line",
    [
        "build/braid plan --preset modern --hybrid-layer-pattern G- --hiden-size 8",  # a flag that is gone
        "build/braid generate --model runs/absent --prompt A | tail -n 1",  # a failure inside a pipe
        "scripts/absent",
    ],
)
def test_a_rotten_command_fails_its_page(checkout, line):
    with pytest.raises(AssertionError):
        run_in(checkout, f"{line}\ntrue\n")
