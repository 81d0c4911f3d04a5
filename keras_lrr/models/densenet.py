"""DenseNet-121 (Huang et al. 2017) in its CIFAR form."""

from keras import layers

from keras_lrr.models._layers import FORMAT, Tensor, average, conv, head, norm, relu

_GROWTH = 32
_LAYERS = (6, 12, 24, 16)


def logits(x: Tensor, classes: int) -> Tensor:
    x = conv(x, 2 * _GROWTH, 3)
    for stage, count in enumerate(_LAYERS):
        if stage > 0:
            # The CIFAR form has no ReLU in its transitions.
            x = conv(norm(x), x.shape[-1] // 2, 1)
            x = layers.AveragePooling2D(2, data_format=FORMAT)(x)
        for _ in range(count):
            y = conv(relu(norm(x)), 4 * _GROWTH, 1)
            y = conv(relu(norm(y)), _GROWTH, 3)
            x = layers.Concatenate()([x, y])
    return head(average(relu(norm(x))), classes)
