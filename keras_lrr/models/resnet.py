"""ResNet (He et al. 2016), in its CIFAR form and in torchvision's ImageNet form."""

from functools import partial

from keras import layers

from keras_lrr.models._layers import FORMAT, Tensor, average, conv, head, norm, relu

_BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


def logits(x: Tensor, classes: int, *, depth: int, imagenet: bool) -> Tensor:
    if imagenet:
        x = relu(norm(conv(x, 64, 7, 2, he=True)))
        # After a ReLU, padding with zeros cannot change a maximum.
        x = layers.ZeroPadding2D(1, data_format=FORMAT)(x)
        x = layers.MaxPooling2D(3, 2, data_format=FORMAT)(x)
    else:
        x = relu(norm(conv(x, 64, 3)))
    for stage, blocks in enumerate(_BLOCKS[depth]):
        for block in range(blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            x = _block(x, 64 * 2**stage, stride, bottleneck=depth >= 50, he=imagenet)
    return head(average(x), classes)


def _block(x: Tensor, width: int, stride: int, *, bottleneck: bool, he: bool) -> Tensor:
    convolve = partial(conv, he=he)
    if bottleneck:
        y = relu(norm(convolve(x, width, 1)))
        y = relu(norm(convolve(y, width, 3, stride)))
        y = norm(convolve(y, 4 * width, 1))
    else:
        y = relu(norm(convolve(x, width, 3, stride)))
        y = norm(convolve(y, width, 3))
    if stride > 1 or x.shape[-1] != y.shape[-1]:
        x = norm(convolve(x, y.shape[-1], 1, stride))
    return relu(layers.Add()([x, y]))
