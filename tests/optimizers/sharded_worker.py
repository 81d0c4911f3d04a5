"""One of two torch processes that train a model whose small variables are sharded."""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
from harness import array, make, small_data


def train_all():
    results = []
    for name in ("AutoShampoo", "AdaGradW", "ShampooW"):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(8, "tanh", name="hidden"), keras.layers.Dense(2)]
        model = keras.Sequential([keras.Input((6,)), *layers])
        model.compile(make(name, global_clipnorm=0.5), "mse")
        for _ in range(3):
            model.train_on_batch(*small_data(12))
        results += map(array, model.weights)
    return results


if __name__ == "__main__":
    job = json.loads(os.environ["TF_CONFIG"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    keras.distribution.initialize(job["cluster"]["worker"][0], 2, rank := job["task"]["index"])
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], ["cpu:0", "cpu:1"])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["hidden/kernel"], layouts["hidden/bias"] = (None, "model"), ("model",)
    keras.distribution.set_distribution(
        keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")
    )
    np.savez(Path(sys.argv[1], f"{rank}.npz"), *train_all())
