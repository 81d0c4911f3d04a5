"""How much memory the data may take."""

from pathlib import Path

import psutil

from keras_lrr.data.errors import DataError

# psutil reports the host's memory, also inside a container that has less.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available() -> int:
    """Return the bytes that this process can still allocate."""
    free = psutil.virtual_memory().available
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    if limit == "max":
        return free
    return max(0, min(free, int(limit) - psutil.Process().memory_info().rss))


def cache_limit() -> int:
    """Return the most bytes worth spending to save work that can be done again."""
    return min(2**31, available() // 4)


def require(size: int, what: str, advice: str) -> None:
    """Refuse to start on something that would end with the process being killed."""
    free = available()
    if size > free:
        raise DataError(
            f"{what} needs {size / 2**30:.1f} GiB of memory and {free / 2**30:.1f} GiB is free. "
            f"{advice}"
        )
