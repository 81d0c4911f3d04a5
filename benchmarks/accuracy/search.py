"""A coordinate search with a fixed budget, which suits a handful of trials better than chance."""

import itertools
from collections.abc import Callable

Point = dict[str, float]


def maximise(score: Callable[[Point], float], start: Point, factors: Point, trials: int) -> Point:
    """Move one setting at a time by its factor while that helps, then halve the steps."""
    seen: dict[tuple[float, ...], float] = {}

    def value(point: Point) -> float:
        key = tuple(point.values())
        if key not in seen and len(seen) < trials:
            seen[key] = score(point)
        return seen.get(key, -float("inf"))

    best = start
    for round_ in itertools.takewhile(lambda _: len(seen) < trials, range(trials)):
        for name, factor in factors.items():
            for power in (1, -1):
                origin = best
                while True:
                    moved = float(f"{best[name] * factor ** (power / 2**round_):.3g}")
                    if value(best) >= value(point := best | {name: moved}):
                        break
                    best = point
                if best is not origin:
                    break
    return best
