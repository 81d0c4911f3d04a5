"""Markdown tables of the records. Every ratio compares rounds of one process."""

import statistics
from collections.abc import Callable
from typing import Any

from keras_lrr._table import markdown

Record = dict[str, Any]
Cell = Callable[[dict[str, Any]], str]


def milliseconds(name: str) -> Cell:
    return lambda results: f"{1000 * statistics.median(results[name]['steps']):.3g}"


def ratio(above: str, below: str) -> Cell:
    def cell(results: dict[str, Any]) -> str:
        pairs = zip(results[above]["steps"], results[below]["steps"], strict=True)
        ratios = [a / b for a, b in pairs]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"

    return cell


def first(*names: str) -> Cell:
    return lambda results: " / ".join(
        f"{results[name]['first']:.1f}" if name in results else "–" for name in names
    )


TABLES: list[tuple[str, str, list[tuple[str, Cell]]]] = [
    (
        "element-wise rules alone, times as fast as the peer",
        "apply",
        [
            ("AdaGradW, ms", milliseconds("AdaGradW")),
            ("AdaGradW against AdamW", ratio("AdamW", "AdaGradW")),
            ("against torch's fused AdamW", ratio("fused", "AdaGradW")),
            *((f"{n} against Adam", ratio("Adam", n)) for n in ("WuCAdam", "RAdam", "AdaBelief")),
        ],
    ),
    (
        "matrix rules alone, times as fast as the peer",
        "apply",
        [
            ("AutoShampoo, ms", milliseconds("AutoShampoo")),
            ("against SOAP", ratio("SOAP", "AutoShampoo")),
            ("ShampooW, ms", milliseconds("ShampooW")),
            ("against ScalableShampoo", ratio("ScalableShampoo", "ShampooW")),
            ("against its bare products", ratio("products", "ShampooW")),
            ("Root step, s", lambda results: f"{results['ShampooW']['root']:.2f}"),
        ],
    ),
    (
        "a whole `fit` step, time over AdamW's",
        "fit",
        [
            ("AdamW, ms", milliseconds("AdamW")),
            *((name, ratio(name, "AdamW")) for name in ("AutoShampoo", "AdaGradW", "ShampooW")),
            (
                "First step, s: AdamW / AutoShampoo / ShampooW",
                first("AdamW", "AutoShampoo", "ShampooW"),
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
    sections = []
    for device in dict.fromkeys(record["device"] for record in records):
        for title, kind, columns in TABLES:
            rows = [
                {"Backend": record["setup"], "Model": record["model"]} | cells
                for record in records
                if (record["device"], record["kind"]) == (device, kind)
                and any(
                    (cells := {n: _fill(cell, record["results"]) for n, cell in columns}).values()
                )
            ]
            if rows:
                table = markdown(rows, optional=[name for name, _ in columns])
                sections.append(f"### {device}: {title}\n\n{table}\n")
    return "\n".join(sections)
