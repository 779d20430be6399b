"""Runs a command, or all tests of a device, until a deadline."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .worker import ALL_TESTS

OUT_OF_TIME = "ran out of time"
_MOST_DETAILS, _LINES_OF_DETAIL = 40, 40


class Outcome(NamedTuple):
    summary: str
    text: str
    is_good: bool


def _tail(text):
    return "\n".join(text.splitlines()[-_LINES_OF_DETAIL:])


def run_command(command, deadline, env=None):
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=env, start_new_session=True
        )
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
            summary = f"failed with status {status}" if status else "finished"
        except subprocess.TimeoutExpired:
            summary = OUT_OF_TIME
        finally:  # With all that it has started.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return Outcome(summary, output.read(), summary == "finished")


def _results(claims):
    """Each test's outcome and its explanation, by name."""
    results = {path.stem: ("failed", path.read_text()) for path in claims.glob("*.error")}
    if (claims / ALL_TESTS).exists():
        for number, name in enumerate(json.loads((claims / ALL_TESTS).read_text())):
            path = claims / str(number)
            if not path.exists():
                results[name] = "not run", ""
            else:
                results[name] = json.loads(path.read_text() or '["crashed or cut off", ""]')
    return results


def run_tests(folder, device, workers, deadline, claims):
    """Goes on from the outcomes in `claims`. A test that was cut off there gets another turn."""
    claims.mkdir(parents=True, exist_ok=True)
    for claim in claims.iterdir():
        if not claim.read_text():
            claim.unlink()
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "gpu_check.worker"]
    command += ["-p", "no:cacheprovider", folder, f"--claims={claims}", f"--on-device={device}"]
    search_path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(search_path)}

    def work(_):
        """Starts a process again for as long as tests are left. Returns their last words."""
        runs = [run_command(command, deadline, env)]
        while runs[-1].summary != OUT_OF_TIME and any(
            outcome == "not run" for outcome, _ in _results(claims).values()
        ):
            runs.append(run_command(command, deadline, env))
        return [_tail(run.text) for run in runs if not run.is_good]

    with ThreadPoolExecutor(workers) as pool:
        last_words = [text for texts in pool.map(work, range(workers)) for text in texts]
    results = _results(claims)

    counts = Counter(outcome for outcome, _ in results.values())
    bad = {n: r for n, r in sorted(results.items()) if r[0] not in ("passed", "skipped", "not run")}
    lines = [f"{outcome}: {name}" for name, (outcome, _) in bad.items()]
    details = [f"\n--- {name}\n{_tail(text)}" for name, (_, text) in bad.items() if text]
    lines += details[:_MOST_DETAILS]
    if not counts["passed"] or counts["crashed or cut off"]:
        lines += [f"\n--- The end of a process\n{text}" for text in last_words[:_MOST_DETAILS]]
    summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted((+counts).items()))
    is_good = counts["passed"] > 0 and not bad and not counts["not run"]
    return Outcome(summary or "no test ran", "\n".join(lines), is_good)
