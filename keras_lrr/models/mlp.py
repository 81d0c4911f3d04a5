"""A fully connected network for the WuC-Adam experiments, whose paper does not describe its own."""

from keras import layers

from keras_lrr.models._layers import FORMAT, Tensor, dense, head, norm, relu


def logits(x: Tensor, classes: int) -> Tensor:
    x = layers.Flatten(data_format=FORMAT)(x)
    for units in (512, 256):
        x = layers.Dropout(0.2)(relu(norm(dense(x, units))))
    return head(x, classes)
