"""Train a KerasCV backbone with KerasCV augmentation, once with each of the three optimizers.

KerasCV needs a Keras before 3.16: in a clone, pip install '.[keras-cv]'
"""

import keras
import keras_cv
import numpy as np
import tensorflow as tf

import keras_lrr
from keras_lrr import data

EPOCHS, BATCH_SIZE, SIDE = 3, 32, 16


def build_model(classes: int) -> keras.Model:
    # Named backbones such as ResNet18Backbone() download their settings. This one needs no network.
    backbone = keras_cv.models.ResNetBackbone(
        stackwise_filters=[64],
        stackwise_blocks=[1],
        stackwise_strides=[1],
        block_type="basic_block",
        include_rescaling=False,
        input_shape=(SIDE, SIDE, 1),
    )
    for layer in backbone.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.9  # The default, 0.99, lags behind so short a run.
    pooling = keras.layers.GlobalAveragePooling2D()
    return keras.Sequential([backbone, pooling, keras.layers.Dense(classes)])


def augmented(x: np.ndarray, y: np.ndarray) -> tf.data.Dataset:
    shift = keras_cv.layers.RandomTranslation(0.1, 0.1, seed=0)
    cutout = keras_cv.layers.RandomCutout(0.25, 0.25, seed=0)
    batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed=0)
    batches = batches.batch(BATCH_SIZE, drop_remainder=True)
    return batches.map(lambda x, y: (cutout(shift(x)), y)).prefetch(2)


def main() -> dict[str, float]:
    digits = data.load("digits", image_size=SIDE)
    train = augmented(*digits.train.arrays())
    steps = EPOCHS * len(train)
    accuracies = {}
    for optimizer in (
        keras_lrr.AdaGradW(keras_lrr.CosineAnnealing(3e-3, steps)),
        keras_lrr.ShampooW(keras_lrr.CosineAnnealing(1e-2, steps)),
        keras_lrr.WuCAdam(total_steps=steps, cycles=1),
    ):
        keras.utils.set_random_seed(0)
        model = build_model(digits.classes)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, metrics=["accuracy"])
        model.fit(train, epochs=EPOCHS, shuffle=False, verbose=0)
        name = type(optimizer).__name__
        accuracies[name] = model.evaluate(*digits.test.arrays(), verbose=0)[1]
        print(f"{name}: {accuracies[name]:.1%} of the test digits")
    return accuracies


if __name__ == "__main__":
    main()
