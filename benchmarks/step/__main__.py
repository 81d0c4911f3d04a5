"""Times our optimizers and their peers, and rewrites the tables in the README beside this file."""

import argparse
import itertools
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
KERAS = ["AdamW", "AutoShampoo", "AdaGradW", "ShampooW"]
PEERS = ["fused", "ScalableShampoo", "SOAP", "products"]
NAMES = {"apply": [*KERAS, "Adam", "WuCAdam", "RAdam", "AdaBelief", *PEERS], "fit": KERAS}
MODELS = [
    *("mlp", "resnet18", "densenet121", "mobilenet-v2", "transformer", "transformer-320"),
    *("lstm", "embedding", "tiny", "many-tiny"),
]


def jobs(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for kind, setup, model in itertools.product(
        arguments.kinds, arguments.backends, arguments.models
    ):
        names = [name for name in NAMES[kind] if name in (arguments.only or NAMES[kind])]
        # Peers on one device are no match for two replicas' work.
        names = [name for name in names if setup != "mirrored" or name not in PEERS]
        yield {
            "kind": kind,
            "setup": setup,
            "model": model,
            "rounds": arguments.rounds,
            "names": names,
        }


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
    return (record["device"], record["kind"], record["setup"], record["model"])


def store(path: Path, new: list[Record]) -> list[Record]:
    """Add records to a JSON-lines file, replacing earlier ones of the same measurement."""
    old = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    records = {_identity(record): record for record in (*old, *new)}.values()
    ordered = sorted(
        records, key=lambda r: (r["device"], SETUPS.index(r["setup"]), MODELS.index(r["model"]))
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in ordered))
    return ordered


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("--kinds", nargs="*", choices=NAMES, default=list(NAMES))
    parser.add_argument("--backends", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--only", nargs="+", choices=NAMES["apply"], help="contenders to time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--records", type=Path, default=Path(__file__).with_name("records.jsonl"))
    parser.add_argument("--page", type=Path, default=Path(__file__).with_name("README.md"))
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
