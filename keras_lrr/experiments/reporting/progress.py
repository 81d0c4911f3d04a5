"""Progress on the terminal: one line that changes, or a line now and then in a log."""

import shutil
import sys
import time


class Progress:
    """Shows how far one run has come, under a `title`."""

    def __init__(self, title: str, verbose: bool = True) -> None:
        self._title, self._verbose = title, verbose
        self._live = sys.stdout.isatty()
        self._interval = 0.2 if self._live else 10.0
        self._shown = time.monotonic()

    def show(self, text: str, *, stays: bool = False, patience: float = 1) -> None:
        """Show `text` on a line that `stays`, or else once `patience` intervals have passed."""
        is_due = stays or time.monotonic() - self._shown >= patience * self._interval
        if not (self._verbose and is_due):
            return
        self._shown = time.monotonic()
        line = f"{self._title}: {text}"
        if self._live:
            line = "\r\033[K" + (line if stays else line[: shutil.get_terminal_size().columns - 1])
        print(line, end="\n" if stays or not self._live else "", flush=True)
