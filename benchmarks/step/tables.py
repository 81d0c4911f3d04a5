"""Markdown tables of the records. Every ratio compares rounds of one process."""

import statistics
from collections.abc import Callable
from typing import Any

Record = dict[str, Any]
Cell = Callable[[dict[str, Any]], str]


def milliseconds(name: str) -> Cell:
    return lambda results: f"{1000 * statistics.median(results[name]['steps']):.3g}"


def ratio(above: str, below: str) -> Cell:
    def cell(results: dict[str, Any]) -> str:
        pairs = zip(results[above]["steps"], results[below]["steps"], strict=True)
        ratios = [a / b for a, b in pairs]
        return f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f}–{max(ratios):.2f})"

    return cell


def first(*names: str) -> Cell:
    return lambda results: " / ".join(
        f"{results[name]['first']:.1f}" if name in results else "–" for name in names
    )


def megabytes(name: str, *keys: str) -> Cell:
    return lambda results: " / ".join(f"{results[name][key] / 1e6:.0f}" for key in keys)


_FIRST = ("First step, s: AdamW / AdaGradW / ShampooW", first("AdamW", "AdaGradW", "ShampooW"))
TABLES: list[tuple[str, str, list[tuple[str, Cell]]]] = [
    (
        "`apply`: how many times as fast (higher is better)",
        "apply",
        [
            ("AdaGradW, ms", milliseconds("AdaGradW")),
            ("without decay", milliseconds("no-decay")),
            ("AdaGradW against AdamW", ratio("AdamW", "AdaGradW")),
            ("against torch's fused AdamW", ratio("fused", "AdaGradW")),
            *((f"{n} against Adam", ratio("Adam", n)) for n in ("WuCAdam", "RAdam", "AdaBelief")),
        ],
    ),
    (
        "`apply` with ShampooW, averaged over a root interval",
        "apply",
        [
            ("ms", milliseconds("ShampooW")),
            ("Root step, s", lambda results: f"{results['ShampooW']['root']:.2f}"),
            ("Times as fast as ScalableShampoo", ratio("ScalableShampoo", "ShampooW")),
            ("Time over the bare products'", ratio("ShampooW", "products")),
            _FIRST,
        ],
    ),
    (
        "A whole `fit` step: time over AdamW's (lower is better)",
        "fit",
        [
            ("AdamW, ms", milliseconds("AdamW")),
            *((name, ratio(name, "AdamW")) for name in ("AdaGradW", "ShampooW")),
            _FIRST,
        ],
    ),
    (
        "Memory in MB",
        "memory",
        [
            ("Weights", megabytes("AdamW", "weights")),
            *(
                (f"{n}: state / peak", megabytes(n, "state", "steady"))
                for n in ("AdamW", "AdaGradW")
            ),
            (
                "ShampooW: state / peak / root peak",
                megabytes("ShampooW", "state", "steady", "root"),
            ),
        ],
    ),
]


def _fill(cell: Cell, results: dict[str, Any]) -> str:
    try:
        return cell(results)
    except KeyError:
        return ""


def render(records: list[Record]) -> str:
    lines = []
    for device in dict.fromkeys(record["device"] for record in records):
        for title, kind, columns in TABLES:
            rows: dict[tuple[str, str], dict[str, Any]] = {}
            for record in records:
                if (record["device"], record["kind"]) == (device, kind):
                    rows.setdefault((record["setup"], record["model"]), {}).update(
                        record["results"]
                    )
            table = [
                [*key, *(_fill(cell, row) for _, cell in columns)] for key, row in rows.items()
            ]
            if table := [row for row in table if any(row[2:])]:
                header = ["Backend", "Model", *(name for name, _ in columns)]
                lines += [f"### {device}: {title}", ""]
                lines += [
                    f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *table)
                ]
                lines.append("")
    return "\n".join(lines)
