"""Which variables are spared weight decay, in a form that survives saving."""

import re
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from keras_lrr.optimizers._backend import Variable
from keras_lrr.optimizers._core.keras_hooks import label


def _describe(variable: Variable) -> dict[str, Any]:
    return {"path": label(variable), "shape": list(variable.shape)}


def _find(saved: dict[str, Any], variables: list[Variable]) -> int | None:
    """The position of a saved variable in a model that was built again."""

    def matches(i: int, parts: int) -> bool:
        same_end = label(variables[i]).split("/")[-parts:] == saved["path"].split("/")[-parts:]
        return same_end and list(variables[i].shape) == list(saved["shape"])

    # Automatic layer names change from one build to the next, so the position comes first.
    if saved.get("of") == len(variables) and matches(saved["position"], parts=1):
        return saved["position"]
    for parts in range(2, saved["path"].count("/") + 3):
        found = [i for i in range(len(variables)) if matches(i, parts)]
        if len(found) == 1:
            return found[0]
    return None


class Exclusions:
    def __init__(
        self,
        var_list: Iterable[Variable] = (),
        var_names: Iterable[str] = (),
        saved: Iterable[dict[str, Any]] = (),
    ) -> None:
        self.variables = list(var_list)
        self.patterns = [re.compile(name) for name in var_names]
        self.saved = [*saved, *map(_describe, self.variables)]

    def resolve(self, variables: list[Variable], key: Callable[[Variable], Hashable]) -> set[int]:
        """The positions in `variables` that are excluded."""
        if self.variables:
            keys = set(map(key, self.variables))
            excluded = {i for i, variable in enumerate(variables) if key(variable) in keys}
        else:
            excluded = set()
            for saved in self.saved:
                if (position := _find(saved, variables)) is not None:
                    excluded.add(position)
                else:
                    warnings.warn(
                        f"'{saved['path']}' was excluded from weight decay, but is not among the "
                        "trainable variables. If it has a new name, it will now decay.",
                        stacklevel=2,
                    )
        self.saved = [
            _describe(variables[i]) | {"position": i, "of": len(variables)}
            for i in sorted(excluded)
        ]
        for pattern in self.patterns:
            # Keras looks at names alone, so that a layer's name silently excludes nothing.
            by_name = {i for i, v in enumerate(variables) if pattern.search(v.name)}
            excluded |= by_name or {i for i, v in enumerate(variables) if pattern.search(label(v))}
        return excluded

    def get_config(self) -> dict[str, Any]:
        return {"var_names": [p.pattern for p in self.patterns], "saved": self.saved}
