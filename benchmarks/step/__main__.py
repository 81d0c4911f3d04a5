"""Times our optimizers and their peers, and rewrites the tables in docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import pages
from benchmarks.step.tables import Record, render

ROOT = Path(__file__).parents[2]
SETUPS = ["tensorflow", "mirrored", "jax", "torch"]
MODELS = ["mlp", "resnet18", "densenet121", "transformer", "embedding"]
KERAS = ["AdamW", "AdaGradW", "ShampooW"]
NAMES = {
    "apply": [
        *KERAS,
        "Adam",
        "WuCAdam",
        "RAdam",
        "AdaBelief",
        "fused",
        "ScalableShampoo",
        "products",
    ],
    "fit": KERAS,
    "memory": KERAS,
}
DEFAULT_MODELS = {
    "apply": [*MODELS, "tiny", "many-tiny", "mobilenet-v2", "lstm", "stack-2", "stack-20"],
    "fit": MODELS,
    "memory": ["resnet18", "stack-2", "stack-20"],
}


def jobs(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for kind in arguments.kinds:
        for setup in arguments.backends:
            names = [name for name in NAMES[kind] if name in (arguments.only or NAMES[kind])]
            if setup == "mirrored":
                # Peers on one device are no match for two replicas' work.
                names = [n for n in names if n not in ("fused", "ScalableShampoo", "products")]
            for model in arguments.models or DEFAULT_MODELS[kind]:
                job = {"kind": kind, "setup": setup, "model": model, "rounds": arguments.rounds}
                if (kind, model) == ("apply", "embedding"):
                    # Memory traffic is the limit here, not the products.
                    yield job | {"names": [*(n for n in names if n != "products"), "no-decay"]}
                elif kind != "memory":
                    yield job | {"names": names}
                elif setup != "mirrored":
                    # A process's peak never falls, so each needs its own.
                    yield from (job | {"names": [name]} for name in names)


def run(job: dict[str, Any]) -> Record | None:
    backend = "tensorflow" if job["setup"] == "mirrored" else job["setup"]
    # The torch peers share the GPU with JAX, which would otherwise take most of it.
    settings = {"KERAS_BACKEND": backend, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-m", "benchmarks.step.measure", json.dumps(job)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
    )
    if done.returncode:
        print(f"{job} failed:\n{done.stderr[-2000:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def _identity(record: Record) -> tuple[Any, ...]:
    names = record["names"] if record["kind"] == "memory" else ()
    return (record["device"], record["kind"], record["setup"], record["model"], *names)


def store(path: Path, new: list[Record]) -> list[Record]:
    """Add records to a JSON-lines file, replacing earlier ones of the same measurement."""
    old = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    records = {_identity(record): record for record in (*old, *new)}.values()
    models = DEFAULT_MODELS["apply"]
    ordered = sorted(
        records, key=lambda r: (r["device"], SETUPS.index(r["setup"]), models.index(r["model"]))
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in ordered))
    return ordered


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("--kinds", nargs="*", choices=NAMES, default=list(NAMES))
    parser.add_argument("--backends", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--models", nargs="+", choices=DEFAULT_MODELS["apply"])
    parser.add_argument("--only", nargs="+", choices=NAMES["apply"], help="contenders to time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--records", type=Path, default=Path(__file__).with_name("records.jsonl"))
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md")
    arguments = parser.parse_args()

    results = []
    for job in jobs(arguments):
        print(job["kind"], job["setup"], job["model"], file=sys.stderr, flush=True)
        results.append(record := run(job))
        store(arguments.records, [record] if record else [])
    print(render([record for record in results if record]))
    if arguments.page.exists():
        pages.fill(arguments.page, render(store(arguments.records, [])))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
