"""Reads from gcov which lines of the code that only a GPU needs have run."""

import json
import linecache
import subprocess
from collections import Counter
from pathlib import Path

_FILES = "csrc/cuda/*", "csrc/kernels/first_use.cpp"
_EXCUSES = {("first_use.cpp", "return nullptr;"): "it is for the CPU, which here plays a GPU"}


def forget(objects: list[Path]) -> None:
    for path in objects:
        path.with_suffix(".gcda").unlink(missing_ok=True)


def _counts(objects: list[Path]) -> Counter[tuple[Path, int]]:
    counts: Counter[tuple[Path, int]] = Counter()
    for path in objects:
        if path.with_suffix(".gcno").exists():
            found = subprocess.run(["gcov", "-jt", path], check=True, capture_output=True).stdout
            for file in json.loads(found)["files"]:
                if any(map((source := Path(file["file"])).match, _FILES)):
                    for line in file["lines"]:
                        counts[source, line["line_number"]] += line["count"]
    return counts


def report(objects: list[Path]) -> bool:
    """Prints the figures, and returns whether each line has run or has an excuse."""
    counts = _counts(objects)
    for pattern in _FILES:
        own = [count for (path, _), count in counts.items() if path.match(pattern)]
        print(f"{sum(map(bool, own))} of {len(own)} lines of {pattern} ran")
    is_complete = bool(counts)
    for path, number in (place for place, count in counts.items() if not count):
        excuse = _EXCUSES.get((path.name, linecache.getline(str(path), number).strip()))
        print(f"{path}:{number} did not run: {excuse or 'it needs a test'}")
        is_complete &= excuse is not None
    return is_complete
