"""`fit` on every GPU with MirroredStrategy, or on two logical devices where there is no GPU."""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

from keras_lrr import CosineAnnealing, ShampooW

if not tf.config.list_physical_devices("GPU"):
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
strategy = tf.distribute.MirroredStrategy(devices)

keras.utils.set_random_seed(0)
with strategy.scope():
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
    )
    optimizer = ShampooW(CosineAnnealing(3e-2, total_steps=5 * 45), global_clipnorm=1.0)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

# The batch size is global: each replica gets its share.
x, y = load_digits(return_X_y=True)
history = model.fit(x / 16, y, batch_size=32, epochs=5, validation_split=0.2, verbose=2).history
print(f"Replicas: {strategy.num_replicas_in_sync}")
print(f"Held-out accuracy: {history['val_accuracy'][-1]:.1%}")
