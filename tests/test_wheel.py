"""The built wheel holds everything that the command needs."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.backend("torch")
def test_the_installed_command_compares(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "keras_lrr", source / "keras_lrr")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "-t", site, source], check=True
    )
    assert (site / "keras_lrr" / "experiments" / "config" / "papers" / "lrr.toml").exists()

    command = [site / "bin" / "keras-lrr", "compare", "--epochs", "1", "--out", "out"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    with open(tmp_path / "out" / "results.csv", encoding="utf-8") as file:
        assert len(list(csv.DictReader(file))) == 6
