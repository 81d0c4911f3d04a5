"""AdaGradW with a step schedule, sparing the biases weight decay."""

import keras
from sklearn.datasets import load_digits

from keras_lrr import AdaGradW, StepDecay

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])

optimizer = AdaGradW(StepDecay(1e-2, step_size=300), weight_decay=0.05)
optimizer.exclude_from_weight_decay(var_names=["bias"])

model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(x / 16, y, epochs=10, validation_split=0.2, verbose=2).history
print(f"Held-out accuracy: {history['val_accuracy'][-1]:.1%}")
