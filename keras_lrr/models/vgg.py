"""VGG (Simonyan and Zisserman 2015) in its CIFAR form, with batch norm."""

from keras import layers

from keras_lrr.models._layers import FORMAT, Tensor, conv, dense, head, norm, relu

_WIDTHS = (64, 128, 256, 512, 512)
_CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 19: (2, 2, 4, 4, 4)}


def logits(x: Tensor, classes: int, *, depth: int) -> Tensor:
    for width, count in zip(_WIDTHS, _CONVOLUTIONS[depth], strict=True):
        for _ in range(count):
            x = relu(norm(conv(x, width, 3, bias=True)))
        x = layers.MaxPooling2D(2, data_format=FORMAT)(x)
    x = layers.Flatten(data_format=FORMAT)(x)
    for _ in range(2):
        x = layers.Dropout(0.5)(relu(dense(x, 4096)))
    return head(x, classes)
