"""Writes the saved models that every later release must open. It adds only those that are missing.

Run it on the oldest supported Keras, which cannot read the layers that a newer one saves.
"""

from pathlib import Path

import keras
import numpy as np
from harness import SETTINGS, array, fit, make, small_data

SAVED = Path(__file__).with_name("saved")
FOLDER = SAVED / "format-2"
DATA = small_data(60, tokens=True)


def outputs(model):
    return array(model(DATA[0]))


def continued(folder=FOLDER):
    """By name, each saved model's outputs after one more epoch."""
    return {name: y for file in folder.glob("continued*.npz") for name, y in np.load(file).items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in SETTINGS.keys() - continued().keys():
        # One variable too large to be packed, and two matrices of one shape.
        table = keras.layers.Embedding(4100, 1, "zeros")
        hidden = [keras.layers.Dense(7, "tanh") for _ in range(3)]
        tokens = keras.Input((2,), dtype="int32")
        model = keras.Sequential(
            [tokens, table, keras.layers.Flatten(), *hidden, keras.layers.Dense(2)]
        )
        model.compile(make(name, weight_decay=1.0), "mse")
        model.optimizer.exclude_from_weight_decay([hidden[1].kernel], ["bias"])
        fit(model, DATA)
        model.save(FOLDER / f"{name}.keras")
        fit(model, DATA)
        np.savez(FOLDER / f"continued-{name}.npz", **{name: outputs(model)})
