"""The benchmarks run and write their pages. Nothing here depends on a timing."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from benchmarks import gpu
from keras_lrr import models
from keras_lrr.experiments.reporting import report
from keras_lrr.experiments.training import checkpoint

ROOT = Path(__file__).parents[1]


@pytest.mark.backend("torch")
def test_it_rewrites_only_the_tables(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- tables -->\nold\n<!-- end of tables -->\nAfter\n", "utf-8")
    command = [sys.executable, "-m", "benchmarks.step", "--backends", "torch"]
    command += ["--kinds", "apply", "--models", "tiny", "--only", "AdamW", "AdaGradW", "ShampooW"]
    command += ["--rounds", "1", "--records", tmp_path / "records.jsonl", "--page", page]
    subprocess.run(command, cwd=ROOT, check=True)
    text = page.read_text("utf-8")
    assert text.startswith("Before\n") and text.endswith("After\n") and "\nold\n" not in text
    assert text.count("| torch   | tiny  |") == 2


@pytest.mark.backend("torch")
def test_the_gpus_measurements_stop_resume_and_fill_their_page(tmp_path, monkeypatch):
    def tiny(name, shape, classes):
        layers = [keras.layers.Flatten(), keras.layers.Dense(classes)]
        return keras.Sequential([keras.Input(shape), *layers])

    monkeypatch.setattr(models, "build", tiny)
    monkeypatch.setattr(report, "write", lambda folder: None)
    monkeypatch.setattr(keras.utils, "clear_session", lambda: None)
    x, y = np.random.default_rng(0).integers(0, 256, (40, 4, 4, 3), "uint8"), np.arange(40) % 2
    np.savez(tmp_path / "tiny.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    page = Path(shutil.copy(ROOT / "docs" / "results.md", tmp_path))
    arguments = ["--data", tmp_path / "tiny.npz", "--out", tmp_path, "--page", page]
    arguments = [
        *map(str, arguments),
        "--stages",
        "race",
        "papers",
        "--epochs",
        "2",
        "--trials",
        "2",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Saver, "save", lambda *_: signal.raise_signal(signal.SIGALRM))
        assert gpu.main(arguments) == 3
    assert gpu.main(arguments) == 0
    filled = page.read_text("utf-8").partition("<!-- gpu -->")[2]
    for label in ("AutoShampoo's share", "| ShampooW ", "| AdaGrad + LRR ", "| WuC-Adam, "):
        assert label in filled
