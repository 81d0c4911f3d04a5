"""ShampooW with a cosine schedule, on a small convolutional network."""

import keras
from sklearn.datasets import load_digits

from keras_lrr import CosineAnnealing, ShampooW

keras.utils.set_random_seed(0)
digits = load_digits()
layers = keras.layers
model = keras.Sequential(
    [layers.Conv2D(16, 3, activation="relu"), layers.Flatten(), layers.Dense(10, "softmax")]
)

optimizer = ShampooW(CosineAnnealing(3e-2, total_steps=5 * 45), weight_decay=0.01)

model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
x = digits.images[..., None] / 16
history = model.fit(x, digits.target, epochs=5, validation_split=0.2, verbose=2).history
print(f"Failed roots: {optimizer.failed_roots.numpy()}")
print(f"Held-out accuracy: {history['val_accuracy'][-1]:.1%}")
