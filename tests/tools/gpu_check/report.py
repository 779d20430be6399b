"""The one report, and the folder beside it from which a second run goes on."""

import json
import shutil
from pathlib import Path

from .parts import Outcome


class Report:
    def __init__(self, path: Path, goes_on: bool) -> None:
        self.path, self.folder = path, path.with_name(f"{path.name}.state")
        if not goes_on:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.saved = self.folder / "parts.json"
        parts = json.loads(self.saved.read_text()) if self.saved.exists() else {}
        self.parts = {name: (Outcome(*o), seconds) for name, (o, seconds) in parts.items()}

    def add(self, name: str, outcome: Outcome, seconds: float) -> None:
        """Writes the report at once, in case this process is stopped."""
        self.parts[name] = outcome, seconds + self.parts.get(name, (None, 0))[1]
        self.saved.write_text(json.dumps(self.parts))
        parts = self.parts.items()
        lines = ["| Part | Outcome | Seconds |", "|---|---|---|"]
        lines += [f"| {name} | {o.summary} | {seconds:.0f} |" for name, (o, seconds) in parts]
        lines += [f"\n## {name}\n\n```\n{o.text.strip()}\n```" for name, (o, _) in parts]
        self.path.write_text("\n".join([*lines, ""]))

    def is_good(self) -> bool:
        return all(outcome.is_good for outcome, _ in self.parts.values())
