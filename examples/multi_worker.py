"""Several machines with MultiWorkerMirroredStrategy.

Keras's `fit` does not work under this strategy, so the loop is written out. Run the script on
each machine, with that machine's index:

    TF_CONFIG='{"cluster": {"worker": ["HOST0:2222", "HOST1:2222"]},
                "task": {"type": "worker", "index": 0}}' python multi_worker.py

Without TF_CONFIG it runs as the only worker.
"""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

from keras_lrr import CosineAnnealing, ShampooW

STEPS, GLOBAL_BATCH, HELD_OUT = 200, 32, 360

# The strategy must exist before any other TensorFlow operation.
strategy = tf.distribute.MultiWorkerMirroredStrategy()

keras.utils.set_random_seed(0)
with strategy.scope():
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
    )
    optimizer = ShampooW(CosineAnnealing(3e-2, STEPS))
    optimizer.build(model.trainable_variables)

x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")


def batches(context):
    rows = tf.data.Dataset.from_tensor_slices((x[:-HELD_OUT], y[:-HELD_OUT]))
    rows = rows.shard(context.num_input_pipelines, context.input_pipeline_id)
    return rows.shuffle(len(x)).repeat().batch(context.get_per_replica_batch_size(GLOBAL_BATCH))


def step(images, labels):
    with tf.GradientTape() as tape:
        logits = model(images, training=True)
        losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        # The optimizer sums over replicas, so divide by the global batch.
        loss = tf.reduce_sum(losses) / GLOBAL_BATCH
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


run = tf.function(lambda batch: strategy.run(step, batch))
iterator = iter(strategy.distribute_datasets_from_function(batches))
for _ in range(STEPS):
    run(next(iterator))

accuracy = (model(x[-HELD_OUT:]).numpy().argmax(axis=1) == y[-HELD_OUT:]).mean()
print(f"Replicas: {strategy.num_replicas_in_sync}")
print(f"Held-out accuracy: {accuracy:.1%}")
