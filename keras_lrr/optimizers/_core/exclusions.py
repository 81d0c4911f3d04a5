"""Which variables are spared weight decay, in a form that survives saving."""

import re
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from keras_lrr.optimizers._backend import Variable
from keras_lrr.optimizers._core.variables import label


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


def _alternatives(pattern: str) -> list[str]:
    """Spell out a regular expression's alternatives: "a(b|c)" gives "a(b)" and "a(c)"."""
    flags = re.match(r"(\(\?[a-zA-Z]+\))*", pattern)
    groups = [[flags.end() if flags else 0]]
    # An escape, a character class, a group's start, or a group's end with any repetition.
    for token in re.finditer(r"\\.|\[\^?\]?(\\.|[^]])*]|\((\?(:|P<\w+>|))?|\)[*+{]?|\|", pattern):
        if token[0].startswith("("):
            # The alternatives of a lookaround or of a repeated group are not separate patterns.
            groups.append([] if token[0] == "(?" else [token.end()])
        elif token[0] == "|" and groups[-1]:
            groups[-1].append(token.end())
        elif token[0].startswith(")"):
            starts = groups.pop()
            if len(starts) > 1 and token[0] == ")" and all(groups):
                return _spelled_out(pattern, starts, token.start())
    return _spelled_out(pattern, groups[0], len(pattern)) if len(groups[0]) > 1 else [pattern]


def _spelled_out(pattern: str, starts: list[int], end: int) -> list[str]:
    ends = [*(start - 1 for start in starts[1:]), end]
    choices = (pattern[start:stop] for start, stop in zip(starts, ends, strict=True))
    patterns = (pattern[: starts[0]] + choice + pattern[end:] for choice in choices)
    return list(dict.fromkeys(each for whole in patterns for each in _alternatives(whole)))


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
        for text in (text for each in self.patterns for text in _alternatives(each.pattern)):
            # Keras looks at names alone, so that a layer's name silently excludes nothing.
            found = {i for i, v in enumerate(variables) if re.search(text, v.name)}
            found = found or {i for i, v in enumerate(variables) if re.search(text, label(v))}
            if not found:
                warnings.warn(
                    f"`exclude_from_weight_decay`: '{text}' matches no trainable variable.",
                    stacklevel=2,
                )
            excluded |= found
        return excluded

    def get_config(self) -> dict[str, Any]:
        return {"var_names": [p.pattern for p in self.patterns], "saved": self.saved}
