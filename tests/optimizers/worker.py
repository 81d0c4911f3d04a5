"""One worker of a MultiWorkerMirroredStrategy run; imported, the same run on one device."""

import sys

import keras
import numpy as np
import tensorflow as tf
from harness import make, small_data, small_model, snapshot


def train(name, strategy, worker):
    options = {"global_clipnorm": 0.1, "gradient_accumulation_steps": 2, "use_ema": True}
    with strategy.scope():
        optimizer = make(name, **options) if name != "ShampooW" else make(name)
        model = small_model(keras.optimizers.LossScaleOptimizer(optimizer), tokens=True)
        model.optimizer.build(model.trainable_variables)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.optimizer.scale_loss(tf.reduce_sum((model(x) - y) ** 2) / 12)
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    run = tf.function(lambda *batch: strategy.run(step, batch), autograph=False)
    x, y = small_data(84, tokens=True)
    y[35] = np.inf  # On the second worker alone. Both must skip the step, and neither wait.
    for batch in np.split(np.arange(84), 7):
        rows = np.split(batch, strategy.num_replicas_in_sync)[worker]
        run(x[rows], y[rows])
    return snapshot(model)


def train_all(strategy=None, worker=0):
    strategy = strategy or tf.distribute.get_strategy()
    return [
        array
        for name in ("AutoShampoo", "AdaGradW", "ShampooW", "WuCAdam")
        for array in train(name, strategy, worker)
    ]


if __name__ == "__main__":
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    np.savez(f"{sys.argv[1]}/{index}.npz", *train_all(strategy, index))
