"""Helpers shared by the tests of the command."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np

from keras_lrr import cli
from keras_lrr.experiments.reporting import plots

HERE = Path(__file__).parent


def run(*arguments):
    return cli.main([str(argument) for argument in arguments])


def skip_plots(monkeypatch):
    for name in ("draw", "draw_time", "draw_trials"):
        monkeypatch.setattr(plots, name, lambda *_: None)


def start(*arguments, prelude="", **environment):
    """Start the command in a new process, after the Python lines in `prelude`."""
    code = f"{prelude}\nimport runpy\nrunpy.run_module('keras_lrr', run_name='__main__')"
    paths = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def write_images(path, train=96, test=31, seed=0):
    """Write three classes of noisy 6 x 6 images that differ in brightness."""
    rng = np.random.default_rng(seed)
    arrays = {}
    for split, count in (("train", train), ("test", test)):
        y = np.arange(count) % 3
        x = rng.integers(0, 200, (count, 6, 6, 1)) + 25 * y[:, None, None, None]
        arrays |= {f"x_{split}": x.astype(np.uint8), f"y_{split}": y}
    np.savez(path, **arrays)
    return path


def plain_model(name, input_shape, classes):
    """A stand-in for `models.build` with no batch norm and no dropout."""
    layers = [keras.layers.Flatten(), keras.layers.Dense(8, "tanh"), keras.layers.Dense(classes)]
    return keras.Sequential([keras.Input(input_shape), *layers])


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def only_run(out):
    [folder] = (out / "runs").iterdir()
    return folder


def stored(out):
    return json.loads((only_run(out) / "run.json").read_text())


def weights(out):
    return keras.saving.load_model(only_run(out) / "model.keras", compile=False).get_weights()


def curves(out):
    """The history of a folder's only run, without its timings."""
    names = ("epoch", "loss", "accuracy", "held_out_loss", "held_out_accuracy", "learning_rate")
    history = rows(only_run(out) / "history.csv")
    return np.array([[float(epoch[name]) for name in names] for epoch in history])


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file.relative_to(folder): file.read_bytes() for file in files}


def table_rows(text):
    """The rows of all Markdown tables in `text`, each as a dictionary."""
    found = []
    for block in text.split("\n\n"):
        lines = [line for line in block.splitlines() if line.startswith("|")]
        cells = [[cell.strip() for cell in line[1:-1].split("|")] for line in lines]
        found += [dict(zip(cells[0], row, strict=True)) for row in cells[2:]]
    return found
