"""Fails if C and CUDA files, or their folders, include each other in a circle."""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = {".c", ".h", ".cu", ".cuh", ".inc"}
INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


def includes(root: Path) -> Iterator[tuple[Path, Path]]:
    """Each file, with each file of the project that it includes."""
    for folder in ("include", "src", "python/ext"):
        for file in sorted((root / folder).rglob("*")):
            for name in INCLUDE.findall(file.read_text("utf-8")) if file.suffix in SUFFIXES else ():
                places = (place / name for place in (file.parent, root / "include", root / "src"))
                if found := next(filter(Path.is_file, places), None):
                    yield file.relative_to(root), found.resolve().relative_to(root)


def find_cycle(root: Path) -> list[Path] | None:
    """Compares the entries of each folder, so a subfolder counts as one with all that it holds."""
    graph: dict[Path, set[Path]] = {}
    for file, included in includes(root.resolve()):
        pairs = zip(*([*path.parents[::-1], path] for path in (file, included)), strict=False)
        user, used = next(((a, b) for a, b in pairs if a != b), (file, included))
        graph.setdefault(user, set()).add(used)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as cycle:
        return list(reversed(cycle.args[1]))
    return None


if __name__ == "__main__":
    if cycle := find_cycle(Path(__file__).parent.parent):
        sys.exit(f"include cycle: {' -> '.join(map(str, cycle))}")
