import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_lrr import models
from keras_lrr.models import _layers, swin

CIFAR, IMAGENET = ((32, 32, 3), 100), ((224, 224, 3), 1000)
RESNET_STAGES = [(32, 64), (16, 128), (8, 256), (4, 512)]

# Name: task, trainable parameters, and (side, channels) of the last map of each size.
PUBLISHED = {
    "mlp": (((28, 28, 1), 10), 785 * 512 + 513 * 256 + 257 * 10 + 2 * (512 + 256), []),
    "resnet18": (CIFAR, 11_220_132, RESNET_STAGES),
    "resnet50": (CIFAR, 23_705_252, [(32, 256), (16, 512), (8, 1024), (4, 2048)]),
    "vgg11": (CIFAR, 28_518_244, [*RESNET_STAGES, (2, 512), (1, 512)]),
    "vgg19": (CIFAR, 39_327_652, [*RESNET_STAGES, (2, 512), (1, 512)]),
    "densenet121": (CIFAR, 7_048_548, [(32, 256), (16, 512), (8, 1024), (4, 1024)]),
    "resnet18-imagenet": (IMAGENET, 11_689_512, [(56, 64), (28, 128), (14, 256), (7, 512)]),
    "resnet50-imagenet": (IMAGENET, 25_557_032, [(56, 256), (28, 512), (14, 1024), (7, 2048)]),
    "swin-t": (IMAGENET, 28_288_354, [(56, 96), (28, 192), (14, 384), (7, 768)]),
    "swin-b": (IMAGENET, 87_768_224, [(56, 128), (28, 256), (14, 512), (7, 1024)]),
}


def stages(model):
    ends = (layers.Add, layers.Concatenate)
    if model.name.startswith("vgg"):
        maps = [layer.input for layer in model.layers if isinstance(layer, layers.MaxPooling2D)]
        maps += [layer.input for layer in model.layers if isinstance(layer, layers.Flatten)]
    else:
        maps = [layer.output for layer in model.layers if isinstance(layer, ends)]
    return list({x.shape[1]: x.shape[3] for x in maps}.items())


def check_step_and_reload(model, tmp_path):
    x = np.random.default_rng(0).normal(size=(2, *model.input_shape[1:])).astype("float32")
    ends = model.trainable_weights[0], model.trainable_weights[-1]
    before = [ops.convert_to_numpy(weight).copy() for weight in ends]
    model.compile(
        keras.optimizers.SGD(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    loss = model.train_on_batch(x, np.array([0, 1]))
    assert np.isfinite(loss)
    for old, weight in zip(before, ends, strict=True):
        assert not np.array_equal(old, ops.convert_to_numpy(weight))

    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    (tmp_path / "model.keras").unlink()
    logits = model.predict_on_batch(x)
    assert logits.dtype == np.float32 and np.isfinite(logits).all()
    np.testing.assert_array_equal(reloaded.predict_on_batch(x), logits)


@pytest.fixture
def policy():
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")


@pytest.mark.backend("torch")
@pytest.mark.parametrize("name", models.NAMES)
def test_matches_the_published_network_trains_and_reloads(name, tmp_path):
    (shape, classes), parameters, maps = PUBLISHED[name]
    keras.utils.set_random_seed(0)
    model = models.build(name, shape, classes)
    assert not model.compiled
    assert model.output_shape == (None, classes)
    assert model.layers[-1].activation is keras.activations.linear
    assert sum(int(np.prod(weight.shape)) for weight in model.trainable_weights) == parameters
    assert stages(model) == maps
    check_step_and_reload(model, tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_a_small_swin_with_padding_trains_and_reloads(dtype, policy, tmp_path):
    policy(dtype)
    images = keras.Input((34, 42, 1))
    model = keras.Model(images, swin.logits(images, 3, width=32, depths=(2, 1), drop_path=0.1))
    assert model.layers[-2].output.dtype == dtype.removeprefix("mixed_")
    check_step_and_reload(model, tmp_path)


@pytest.mark.core
def test_mlp_under_mixed_precision_trains_and_reloads(policy, tmp_path):
    policy("mixed_bfloat16")
    model = models.build("mlp", (5,), 3)
    assert model.layers[-2].output.dtype == "bfloat16"
    check_step_and_reload(model, tmp_path)


@pytest.mark.backend("torch")
class TestAgainstTorch:
    @pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 2), (7, 2)])
    def test_convolutions_pad_alike(self, size, stride):
        import torch

        x = torch.randn(2, 8, 10, 3, generator=torch.Generator().manual_seed(0))
        images = keras.Input((8, 10, 3))
        model = keras.Model(images, _layers.conv(images, 4, size, stride))
        kernel = model.weights[0].value.permute(3, 2, 0, 1)
        expected = torch.conv2d(x.permute(0, 3, 1, 2), kernel, stride=stride, padding=size // 2)
        torch.testing.assert_close(model(x), expected.permute(0, 2, 3, 1))

    def test_layers_start_at_the_default_scales(self):
        import torch

        keras.utils.set_random_seed(0)
        images = keras.Input((4, 4, 16))
        x = _layers.conv(images, 2000, 3, bias=True)
        model = keras.Model(images, _layers.dense(_layers.average(x), 1000))
        theirs = torch.nn.Sequential(torch.nn.Conv2d(16, 2000, 3), torch.nn.Linear(2000, 1000))
        for ours, expected in zip(model.get_weights(), theirs.parameters(), strict=True):
            assert ours.std() == pytest.approx(expected.std().item(), rel=0.07)
            assert np.abs(ours).max() == pytest.approx(expected.abs().max().item(), rel=0.02)

    def test_batch_norm_has_the_same_momentum_and_epsilon(self):
        import torch

        x = 0.01 + 0.01 * torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
        inputs = keras.Input((4,))
        model, theirs = keras.Model(inputs, _layers.norm(inputs)), torch.nn.BatchNorm1d(4)
        torch.testing.assert_close(model(x, training=True), theirs(x), atol=1e-4, rtol=1e-4)
        np.testing.assert_allclose(model.get_weights()[2], theirs.running_mean, rtol=1e-5)

    @pytest.mark.parametrize("name", ["resnet18", "resnet18-imagenet"])
    def test_resnet_kernels_start_at_the_reference_scale(self, name):
        import torch

        keras.utils.set_random_seed(0)
        for layer in models.build(name, (32, 32, 3), 10).layers:
            if isinstance(layer, layers.Conv2D):
                size, _, inputs, outputs = layer.kernel.shape
                expected = torch.nn.Conv2d(inputs, outputs, size).weight
                if name.endswith("imagenet"):
                    torch.nn.init.kaiming_normal_(expected, mode="fan_out", nonlinearity="relu")
                assert layer.get_weights()[0].std() == pytest.approx(
                    expected.std().item(), rel=0.06
                )


@pytest.mark.backend("torch")
def test_swin_starts_at_the_reference_scales_and_drops_whole_paths():
    keras.utils.set_random_seed(0)
    model = models.build("swin-t", (8, 8, 3), 10)
    for weight in model.trainable_weights[2:]:
        values = ops.convert_to_numpy(weight)
        if weight.name in ("kernel", "relative_position_bias"):
            assert values.std() == pytest.approx(0.02, rel=0.1 if values.size < 5000 else 0.03)
        else:
            assert (values == (weight.name == "gamma")).all()

    drops = [layer for layer in model.layers if isinstance(layer, layers.Dropout)]
    assert [d.rate for d in drops] == pytest.approx([0.2 * (i // 2) / 11 for i in range(2, 24)])
    kept = ops.convert_to_numpy(drops[-1](np.ones((200, 2, 2, 3), "float32"), training=True))
    assert {tuple(np.unique(image)) for image in kept} == {(0,), (1.25,)}


@pytest.mark.backend("jax")
def test_the_seed_decides_the_initial_weights():
    def kernel(seed):
        keras.utils.set_random_seed(seed)
        return models.build("mlp", (4,), 2).get_weights()[0]

    np.testing.assert_array_equal(kernel(1), kernel(1))
    assert not np.array_equal(kernel(1), kernel(2))


@pytest.mark.backend("torch")
def test_a_channels_first_keras_config_changes_nothing():
    keras.config.set_image_data_format("channels_first")
    try:
        assert stages(models.build("resnet18", *CIFAR)) == RESNET_STAGES
    finally:
        keras.config.set_image_data_format("channels_last")


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("resnet", (32, 32, 3), 10), "Unknown model 'resnet'. Choose from: mlp, resnet18"),
        (("vgg11", (28, 28, 1), 10), "at least 32 × 32"),
        (("densenet121", (7, 32, 3), 10), "at least 8 × 8"),
        (("resnet18", (784,), 10), r"\(height, width, channels\)"),
        (("mlp", (None, 3), 10), "input_shape"),
        (("mlp", 784, 10), "input_shape"),
        (("mlp", (), 10), "input_shape"),
        (("mlp", (4,), 0), "classes"),
        (("mlp", (4,), 2.5), "classes"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        models.build(*arguments)
