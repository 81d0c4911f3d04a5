"""The error for requests that cannot be carried out."""

from collections.abc import Collection


class ExperimentError(ValueError):
    """A mistake that the user can mend. The message is one line and names the way out."""


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    """Raise unless `name` is one of the `known` names of its `kind`."""
    if name not in known:
        raise ExperimentError(f"Unknown {kind} {name!r}. Choose from: {', '.join(known)}.")
