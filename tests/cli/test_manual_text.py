"""What the manual's pages refer to must exist: links, headings, files, flags and functions."""

import re

import pytest
from conftest import ROOT

PATTERNS = ["*.md", "docs/**/*.md", "examples/**/*.md", "tests/README.md"]
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))

# Flags of other programs, and of the benchmarks and scripts.
FOREIGN_FLAGS = """--all --allow-run-as-root --oversubscribe --mpi --install --prefix --no-deps --config-settings
    --cflags --libs --nproc_per_node --peer --no-check --gb-per-s --prompt-length --tokenizer --flag"""


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link that stays inside the project."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@pytest.fixture(params=PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def page(request):
    return request.param


@pytest.fixture(scope="module")
def known_flags(braid):
    """A pattern for all that braid honours, ignores or refuses, where a star stands for any ending."""
    text = braid("flags").stdout + braid("flags", "--megatron").stdout + "--help --version --megatron"
    return re.compile("|".join(flag.replace("*", ".*") for flag in set(re.findall(r"--[a-z][\w*-]*", text))))


def test_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or anchor and anchor not in anchors(path)
    ]
    assert broken == []


def test_named_files_exist(page):
    paths = re.findall(r"`((?:bench|docs|examples|include|presets|scripts|src|tests)/[\w./-]*)[` ]", page.read_text())
    assert [path for path in paths if "NAME" not in path and not (ROOT / path).exists()] == []


def test_named_flags_exist(page, known_flags):
    flags = set(re.findall(r"(?<![\w#-])--[a-z][\w-]*", page.read_text())) - set(FOREIGN_FLAGS.split())
    assert sorted(flag for flag in flags if not known_flags.fullmatch(flag)) == []


def test_the_readme_links_to_every_page():
    assert set(ROOT.glob("docs/**/*.md")) - {path for path, _ in links(ROOT / "README.md")} == set()


def test_the_c_page_names_every_function_and_no_other():
    header = (ROOT / "include/braid.h").read_text()
    named = set(re.findall(r"`(braid_\w+)`", (ROOT / "docs/c-api.md").read_text()))
    assert named - set(re.findall(r"typedef struct (\w+)", header)) == set(re.findall(r"\b(braid_\w+)\(", header))
