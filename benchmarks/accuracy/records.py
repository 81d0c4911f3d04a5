"""Every run so far, one a line, so that the study can stop and go on."""

import json
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_name("records.jsonl")

Record = dict[str, Any]


def find(file: Path, **wanted: Any) -> list[Record]:
    lines = file.read_text("utf-8").splitlines() if file.exists() else []
    return [r for r in map(json.loads, lines) if all(r.get(k) == v for k, v in wanted.items())]


def add(file: Path, *runs: Record) -> None:
    with file.open("a", encoding="utf-8") as lines:
        lines.write("".join(json.dumps(run) + "\n" for run in runs))
