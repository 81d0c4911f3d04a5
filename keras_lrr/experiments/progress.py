"""Progress on the terminal: one line that changes, or a line now and then in a log."""

import shutil
import sys
import time


class Progress:
    """Shows how far one run has come, under a `title`."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._live = sys.stdout.isatty()
        self._interval = 0.2 if self._live else 10.0
        self._shown = time.monotonic()

    def update(self, text: str, *, patience: float = 1) -> None:
        """Show `text`, unless the last line is newer than `patience` intervals."""
        if time.monotonic() - self._shown >= patience * self._interval:
            self._show(text, last=False)

    def say(self, text: str) -> None:
        """Show `text` on a line that stays."""
        self._show(text, last=True)

    def _show(self, text: str, last: bool) -> None:
        self._shown = time.monotonic()
        line = f"{self._title}: {text}"
        if self._live:
            line = "\r\033[K" + (line if last else line[: shutil.get_terminal_size().columns - 1])
        print(line, end="\n" if last or not self._live else "", flush=True)
