"""The examples and the docstrings run as written."""

import doctest
import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import harness
import pytest
from cluster import run_two_workers

import keras_lrr

ROOT = Path(__file__).parents[2]


def accuracy(output):
    return float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1])


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(n, marks=harness.on_torch) for n in ("adagradw", "shampoow", "wuc_adam")),
        "auto_shampoo",
    ],
)
def test_one_device(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert accuracy(capsys.readouterr().out) > 85


@pytest.mark.backend("tensorflow")
def test_multi_gpu():
    command = [sys.executable, ROOT / "examples" / "multi_gpu.py"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "Replicas: 2" in output and accuracy(output) > 85


@pytest.mark.backend("tensorflow")
def test_multi_worker():
    first, second = run_two_workers(ROOT / "examples" / "multi_worker.py")
    assert "Replicas: 2" in first and accuracy(first) == accuracy(second) > 85


@harness.on_torch
@pytest.mark.parametrize(
    "module", sorted({getattr(keras_lrr, n).__module__ for n in keras_lrr.__all__})
)
def test_docstrings(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed


def test_the_compatibility_table_names_real_tests():
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs" / "compatibility.md").read_text("utf-8"))
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert named and [name for name in named if f"def {name}(" not in source] == []
