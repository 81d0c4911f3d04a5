"""The one exception that bad data raises."""

from collections.abc import Sequence


class DataError(ValueError):
    """The data cannot be used. The message is one line: what is wrong and what is accepted."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


def some(items: Sequence[object], limit: int = 5) -> str:
    """List the first few items for a message."""
    listed = ", ".join(map(str, items[:limit]))
    return listed if len(items) <= limit else f"{listed} and {len(items) - limit} more"
