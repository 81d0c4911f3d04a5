"""WuC-Adam, which brings its own schedule and needs only the length of the run."""

import math

import keras
from sklearn.datasets import load_digits

from keras_lrr import WuCAdam

EPOCHS, BATCH_SIZE, HELD_OUT = 10, 32, 360

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
train, held_out = (x[:-HELD_OUT] / 16, y[:-HELD_OUT]), (x[-HELD_OUT:] / 16, y[-HELD_OUT:])
model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])

optimizer = WuCAdam(total_steps=EPOCHS * math.ceil(len(train[0]) / BATCH_SIZE))

model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(*train, BATCH_SIZE, EPOCHS, validation_data=held_out, verbose=2).history
print(f"Held-out accuracy: {history['val_accuracy'][-1]:.1%}")
