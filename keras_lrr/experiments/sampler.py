"""Choosing a search's next point: the upper confidence bound of a Gaussian process on a grid.

It makes good use of a dozen trials, never repeats a point, and takes about a millisecond for each
proposal. It sees only the order of the results, so a diverged run does not flatten the rest.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

# The variance of a result's noise, and how many deviations of doubt count in a point's favour.
_NOISE, _OPTIMISM = 0.05, 1.0


class Sampler:
    """`points` has a row for each candidate, in units over which results stay alike."""

    def __init__(self, points: np.ndarray, first: Sequence[int]) -> None:
        self._points, self._first = points, list(dict.fromkeys(first))
        self._tried: list[int] = []
        # The rows of L⁻¹·K, where K is the covariance of the tried points with all of them and L
        # is the Cholesky factor of their own. Each trial adds one row.
        self._rows = np.empty((len(points), len(points)), "float64")
        self._pivots: list[float] = []
        self._variance = np.ones(len(points))

    def propose(self, results: Sequence[Any]) -> int:
        """Return the next candidate. `results` are those of the earlier ones; more is better."""
        count = len(self._tried)
        rows = self._rows[:count]
        if count < len(self._first):
            choice = self._first[count]
        else:
            ranks = np.argsort(sorted(range(count), key=lambda i: (results[i], -i)))
            weights = np.array([NormalDist().inv_cdf((rank + 0.5) / count) for rank in ranks])
            for i, tried in enumerate(self._tried):
                weights[i] = (weights[i] - rows[:i, tried] @ weights[:i]) / self._pivots[i]
            bound = weights @ rows + _OPTIMISM * np.sqrt(self._variance)
            bound[self._tried] = -np.inf
            choice = int(bound.argmax())
        covariance = np.exp(-0.5 * np.square(self._points - self._points[choice]).sum(1))
        self._pivots.append(np.sqrt(self._variance[choice] + _NOISE))
        self._rows[count] = (covariance - rows[:, choice] @ rows) / self._pivots[-1]
        self._variance = np.maximum(self._variance - self._rows[count] ** 2, 0)
        self._tried.append(choice)
        return choice
