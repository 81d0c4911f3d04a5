"""The step benchmark runs and writes its page. Nothing here depends on a timing."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.backend("torch")
def test_it_rewrites_only_the_tables(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- tables -->\nold\n<!-- end of tables -->\nAfter\n", "utf-8")
    command = [sys.executable, "-m", "benchmarks.step", "--backends", "torch"]
    command += ["--kinds", "apply", "--models", "tiny", "--only", "AdamW", "AdaGradW", "ShampooW"]
    command += ["--rounds", "1", "--records", tmp_path / "records.jsonl", "--page", page]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    text = page.read_text("utf-8")
    assert text.startswith("Before\n") and text.endswith("After\n") and "\nold\n" not in text
    assert text.count("| torch   | tiny  |") == 2
