"""The model of a run: one of ours by name, or the user's `.keras` file."""

import functools
import hashlib
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_lrr import models
from keras_lrr.data import Dataset
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.recipe import is_model_file

_PREPROCESSING = (keras.layers.Rescaling, keras.layers.Normalization)


class Network:
    """One of `models.NAMES`, built to fit the data.

    Attributes:
        dataset: The data, in the form that the model takes.
        fingerprint: Of a file's content.
        precision: The dtype policy, if the model brings its own.
        logits: Whether it gives logits and not probabilities.
        binary: Whether it has one output for two classes.
    """

    fingerprint: str | None = None
    precision: str | None = None
    logits, binary = True, False

    def __init__(self, name: str, dataset: Dataset) -> None:
        self.name, self.dataset = name, dataset

    def build(self) -> keras.Model:
        try:
            return models.build(self.name, self.dataset.input_shape, self.dataset.classes)
        except ValueError as error:
            raise ExperimentError(str(error)) from None

    @functools.cached_property
    def weights(self) -> int:
        """How many it trains."""
        # In this scope, Keras neither allocates nor initialises them.
        with keras.StatelessScope(initialize_variables=False):
            return count_weights(self.build())

    def objective(self) -> dict[str, Any]:
        """The loss and the metrics, as arguments of `compile`."""
        kind = "Binary" if self.binary else "Categorical"
        accuracy = {"threshold": 0.0} if self.binary and self.logits else {}
        return {
            "loss": getattr(keras.losses, f"{kind}Crossentropy")(from_logits=self.logits),
            # Unlike Keras's loss, these leave out the L2 penalty and the padding of a last batch.
            "weighted_metrics": [
                getattr(keras.metrics, f"{kind}Crossentropy")("entropy", from_logits=self.logits),
                getattr(keras.metrics, f"{kind}Accuracy")("accuracy", **accuracy),
            ],
        }


class _File(Network):
    """Every run starts from the file's weights."""

    def __init__(self, path: Path, dataset: Dataset) -> None:
        if not path.is_file():
            raise ExperimentError(f"There is no model file {path}.")
        self.name, self._path = path.name, path.absolute()
        with path.open("rb") as file:
            self.fingerprint = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        model = self.build()
        layers = _leaves(model)
        self.weights = count_weights(model)
        if not self.weights:
            raise ExperimentError(
                f"{self.name} has no trainable weights. Build or unfreeze it before saving."
            )
        policies = {layer.dtype_policy.name for layer in layers}
        self.precision = max(policies & {"mixed_float16", "mixed_bfloat16"}, default="float32")
        raw = any(isinstance(layer, _PREPROCESSING) for layer in layers)
        self.dataset = dataset.viewed(self._input_shape(model, dataset.input_shape), raw)
        self._read_outputs(model, getattr(layers[-1], "activation", None))

    def build(self) -> keras.Model:
        try:
            model = keras.saving.load_model(self._path, compile=False, safe_mode=True)
        # What a damaged or foreign file raises depends on where Keras meets the trouble.
        except Exception as error:
            raise ExperimentError(f"Cannot load {self.name}: {_reason(error)}") from None
        if not isinstance(model, keras.Model):
            raise ExperimentError(f"{self.name} holds a {type(model).__name__}, not a model.")
        return model

    def _input_shape(self, model: keras.Model, given: tuple[int, ...]) -> tuple[int, ...]:
        inputs = getattr(model, "inputs", None)
        if not inputs:
            return given
        if len(inputs) > 1:
            raise ExperimentError(f"{self.name} takes {len(inputs)} inputs, and the data has one.")
        wanted = tuple(inputs[0].shape[1:])
        grey = [given[:2]] if given[2:] == (1,) else []
        for shape in (given, *grey, (math.prod(given),)):
            if len(shape) == len(wanted) and all(map(lambda a, b: a in (None, b), wanted, shape)):
                return shape
        raise ExperimentError(
            f"{self.name} takes inputs of shape {wanted}, and the data's are {given}. "
            "Change --data or --image-size."
        )

    def _read_outputs(self, model: keras.Model, activation: Any) -> None:
        x, _ = next(self.dataset.train.batches(2))
        try:
            outputs = model(x)
        except Exception as error:
            raise ExperimentError(f"{self.name} cannot take the data: {_reason(error)}") from None
        classes = self.dataset.classes
        shapes = [tuple(y.shape[1:]) for y in keras.tree.flatten(outputs)]
        self.binary = classes == 2 and shapes == [(1,)]
        if not (keras.ops.is_tensor(outputs) and (self.binary or shapes == [(classes,)])):
            raise ExperimentError(
                f"{self.name} must give one array with a score for each of the {classes} classes. "
                f"Its outputs have the shapes {shapes}."
            )
        sigmoid = activation is keras.activations.sigmoid
        if sigmoid and not self.binary:
            raise ExperimentError(
                f"{self.name} ends in a sigmoid, which does not choose among classes. "
                "End it in a softmax or in no activation."
            )
        # A softmax can hide in a layer, an operation or a subclass, so its output is the test.
        y = keras.ops.convert_to_numpy(keras.ops.cast(outputs, "float32"))
        softmax = not self.binary and (y >= 0).all() and np.allclose(y.sum(1), 1, atol=0.01)
        self.logits = not (sigmoid or softmax)


def count_weights(model: keras.Model) -> int:
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def _leaves(layer: keras.Layer) -> list[keras.Layer]:
    inner = getattr(layer, "layers", None)
    return [leaf for part in inner for leaf in _leaves(part)] if inner else [layer]


def _reason(error: BaseException) -> str:
    """The root of Keras's nested errors, without the config and the advice that follow it."""
    while inner := error.__cause__ or (not error.__suppress_context__ and error.__context__):
        error = inner
    text = " ".join(str(error).split())
    if "safe_mode" in text or "Could not locate" in text:
        return (
            "it holds a Lambda layer or a custom object, which safe mode does not load. "
            "Use keras_lrr.experiments.compare from Python."
        )
    if "File not found" in text:
        return "it is not a whole Keras 3 archive. Save it with model.save()."
    return text[:300]


def find(model: str, dataset: Dataset) -> Network:
    """Return the network that a recipe names, checked against the data if it is a file."""
    return (
        _File(Path(model).expanduser(), dataset)
        if is_model_file(model)
        else Network(model, dataset)
    )
