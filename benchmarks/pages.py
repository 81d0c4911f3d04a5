"""Putting a benchmark's tables into a page of the manual."""

from pathlib import Path


def fill(page: Path, text: str, name: str = "tables") -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end of name -->`."""
    old, start, end = page.read_text("utf-8"), f"<!-- {name} -->\n", f"<!-- end of {name} -->"
    page.write_text(f"{old[: old.index(start)]}{start}\n{text}\n{old[old.index(end) :]}", "utf-8")
