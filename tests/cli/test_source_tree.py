"""The folders of src/ are those of docs/architecture.md, and include only from the ones above them there."""

import re

from conftest import ROOT

SOURCE = ROOT / "src"
PAGE = (ROOT / "docs/architecture.md").read_text()
ORDER = re.findall(r"(?m)^\| `src/(\w+)/` \|", PAGE)
BACK_ENDS = {"kernels/reference", "kernels/cpu", "kernels/cuda"}


def includes():
    """Each source, and each file of src/ that it includes, by their paths from there."""
    for path in sorted(SOURCE.rglob("*")):
        if path.suffix not in (".c", ".h", ".cu", ".cuh", ".inc"):
            continue
        for name in re.findall(r'(?m)^\s*#\s*include\s*["<]([^">]+)', path.read_text()):
            found = [place.resolve() for place in (path.parent / name, SOURCE / name) if place.is_file()]
            if found:
                yield path.relative_to(SOURCE), found[0].relative_to(SOURCE)


def test_the_page_has_every_folder():
    assert sorted(ORDER) == sorted(path.name for path in SOURCE.iterdir() if path.is_dir())
    inner = [path for path in SOURCE.glob("*/*") if path.is_dir() and path.name != "__pycache__"]
    assert [path for path in inner if f"`{path.name}/`" not in PAGE] == []


def test_the_pages_files_exist():
    names = re.findall(r"`([\w/]+/\w+\.[ch])`", PAGE)
    assert names and [name for name in names if not (SOURCE / name).exists() and not (ROOT / name).exists()] == []


def test_a_folder_includes_only_from_those_above_it():
    pairs = list(includes())
    assert {user.parts[0] for user, _ in pairs} == set(ORDER)
    assert [(user, used) for user, used in pairs if ORDER.index(used.parts[0]) > ORDER.index(user.parts[0])] == []


def test_a_back_end_is_reached_only_through_the_table_of_kernels():
    assert [(user, used) for user, used in includes() if str(used.parent) in BACK_ENDS - {str(user.parent)}] == []
