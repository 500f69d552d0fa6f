"""A run's folder. `docs/runs.md` describes the summary, from which alone the page is made."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._page import render

FORMAT = 1


def write_run(folder: Path, summary: Mapping[str, Any]) -> None:
    # JSON has no word for a loss that diverged, so it becomes null.
    plain = json.loads(json.dumps(summary, default=_to_list), parse_constant=lambda _: None)
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(plain.items()))
    _replace(folder / "summary.json", "{\n" + ",\n".join(lines) + "\n}\n")
    _replace(folder / "report.html", render(folder.name, plain))


def _to_list(array: Any) -> Any:
    return array.tolist()


def _replace(path: Path, text: str) -> None:
    unfinished = path.with_name(f".unfinished-{path.name}")
    unfinished.write_text(text, encoding="utf-8", errors="replace")
    unfinished.replace(path)
