"""Writes the saved models that every later release must open. Never overwrite a released set.

Run it on the oldest supported Keras, which cannot read the layers that a newer one saves.
"""

from pathlib import Path

import keras
import numpy as np
from harness import SETTINGS, array, fit, make, small_data

FOLDER = Path(__file__).with_name("saved") / "format-1"
DATA = small_data(60, tokens=True)


def outputs(model):
    return array(model(DATA[0]))


if __name__ == "__main__":
    FOLDER.mkdir(parents=True)
    continued = {}
    for name in SETTINGS:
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
        continued[name] = outputs(model)
    np.savez(FOLDER / "continued.npz", **continued)
