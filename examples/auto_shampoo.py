"""AutoShampoo with early stopping. It needs no schedule, so the run can end at any epoch."""

import keras
from sklearn.datasets import load_digits

from keras_lrr import AutoShampoo

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])

model.compile(AutoShampoo(), "sparse_categorical_crossentropy", metrics=["accuracy"])
stop = keras.callbacks.EarlyStopping(patience=2)
history = model.fit(x / 16, y, epochs=30, validation_split=0.2, callbacks=[stop], verbose=2).history
print(f"Held-out accuracy: {history['val_accuracy'][-1]:.1%}")
