"""Gives each run its share of the costly cases, so that all are run in the course of some commits.

As a script, it prints the seed of this commit.
"""

import os
import random
import subprocess
from collections import defaultdict
from pathlib import Path

SLOW_TURNS = 3  # For a slow test without a number of its own.


def seed_of_this_commit():
    """Its author's time, which a rebase keeps, or else SEED. Outside a repository it is 0."""
    command = "git log -1 --format=%at"
    found = subprocess.run(command, shell=True, cwd=Path(__file__).parent, capture_output=True)
    return int(os.environ.get("SEED") or found.stdout or 0)


def waiting_for_their_turn(items, seed):
    """Of pytest's items. Those of one test that are marked `rotated(n)` take turns in n groups."""
    families, waiting = defaultdict(list), []
    for item in items:
        marker = item.get_closest_marker("rotated")
        turns = marker.args[0] if marker else item.get_closest_marker("slow") and SLOW_TURNS
        if turns and not item.get_closest_marker("cuda"):  # A GPU is seldom at hand.
            families[item.nodeid.partition("[")[0], turns].append(item)
    for (name, turns), family in families.items():
        order = random.Random(name)
        order.shuffle(family)
        first = order.randrange(turns)
        waiting += [item for n, item in enumerate(family, first) if n % turns != seed % turns]
    return waiting


if __name__ == "__main__":
    print(seed_of_this_commit())
