"""timm's ImageNet ResNet18 from Hugging Face, with a new output layer, for fine-tuning."""

import re

import keras

from keras_lrr import models

REPOSITORY = "timm/resnet18.a1_in1k"
_NORM = ("weight", "bias", "running_mean", "running_var")


def _creation_order(layer: keras.Layer) -> int:
    return int(re.sub(r"^\D+2d|\D", "", layer.name) or 0)


def resnet18() -> keras.Model:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    names = [("conv1", "bn1")]
    for block in (f"layer{stage}.{i}" for stage in (1, 2, 3, 4) for i in (0, 1)):
        parts = [("conv1", "bn1"), ("conv2", "bn2"), ("downsample.0", "downsample.1")]
        names += [(f"{block}.{conv}", f"{block}.{norm}") for conv, norm in parts]
    names = [pair for pair in names if f"{pair[0]}.weight" in stored]

    model = models.build("resnet18-imagenet", (32, 32, 3), 100)
    convolutions, norms = (
        sorted((layer for layer in model.layers if isinstance(layer, kind)), key=_creation_order)
        for kind in (keras.layers.Conv2D, keras.layers.BatchNormalization)
    )
    for convolution, norm, (conv_name, norm_name) in zip(convolutions, norms, names, strict=True):
        convolution.set_weights([stored[f"{conv_name}.weight"].transpose(2, 3, 1, 0)])
        norm.set_weights([stored[f"{norm_name}.{part}"] for part in _NORM])
    return model
