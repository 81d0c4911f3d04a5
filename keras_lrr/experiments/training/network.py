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
from keras_lrr.experiments.config.recipe import is_model_file
from keras_lrr.experiments.errors import ExperimentError
from keras_lrr.experiments.training.task import count_weights

_SCALING_LAYERS = (keras.layers.Rescaling, keras.layers.Normalization)
_SCALING_OPERATIONS = ("Multiply", "Divide", "TrueDivide", "Subtract")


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
    def size(self) -> tuple[int, int]:
        """The weights that it trains, and the values that its layers give for one example."""
        # In this scope, Keras neither allocates nor initialises the weights.
        with keras.StatelessScope(initialize_variables=False):
            return _size(self.build())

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
        layers = [part for part in _parts(model) if isinstance(part, keras.Layer)]
        self.size = _size(model)
        if not self.size[0]:
            raise ExperimentError(
                f"{self.name} has no trainable weights. Build or unfreeze it before saving."
            )
        policies = {layer.dtype_policy.name for layer in layers}
        self.precision = max(policies & {"mixed_float16", "mixed_bfloat16"}, default="float32")
        self.dataset = self._view(model, dataset)
        self._read_outputs(model)

    def build(self) -> keras.Model:
        try:
            model = keras.saving.load_model(self._path, compile=False, safe_mode=True)
        # What a damaged or foreign file raises depends on where Keras meets the trouble.
        except Exception as error:
            raise ExperimentError(f"Cannot load {self.name}: {_reason(error)}") from None
        if not isinstance(model, keras.Model):
            raise ExperimentError(f"{self.name} holds a {type(model).__name__}, not a model.")
        return model

    def _view(self, model: keras.Model, dataset: Dataset) -> Dataset:
        """Return the data in the form that the model asks for."""
        inputs, parts = getattr(model, "inputs", None) or [], _parts(model)
        if len(inputs) > 1:
            raise ExperimentError(f"{self.name} takes {len(inputs)} inputs, and the data has one.")
        first = next(i for i, part in enumerate([*parts, None]) if not part or _has_a_matrix(part))
        table = parts[first] if first < len(parts) else None
        tokens = isinstance(table, keras.layers.Embedding)
        integers = tokens or any("int" in str(x.dtype) for x in inputs)
        as_stored = integers or any(
            isinstance(part, _SCALING_LAYERS)
            or (not isinstance(part, keras.Layer) and type(part).__name__ in _SCALING_OPERATIONS)
            for part in parts[:first]
        )
        shape, channels_first = self._input_shape(inputs, dataset, as_stored)
        if integers:
            self._check_integers(dataset.viewed(shape, True, channels_first, False), table, tokens)
        return dataset.viewed(shape, as_stored, channels_first, integers)

    def _input_shape(
        self, inputs: list[Any], dataset: Dataset, as_stored: bool
    ) -> tuple[tuple[int, ...], bool]:
        """Return the shape of an example, and whether its channels come first."""
        given = dataset.input_shape
        stored_first = as_stored and dataset.storage.channels_first and given[-1] > 1
        forms = [(given, False), ((given[-1], *given[:-1]), len(given) == 3)]
        forms = forms[::-1] if stored_first else forms
        forms += [(given[:2], False)] * (given[2:] == (1,)) + [((math.prod(given),), stored_first)]
        if not inputs:
            return forms[0]
        wanted = tuple(inputs[0].shape[1:])
        for shape, channels_first in forms:
            if len(shape) == len(wanted) and all(map(lambda a, b: a in (None, b), wanted, shape)):
                return shape, channels_first
        raise ExperimentError(
            f"{self.name} takes inputs of shape {wanted}, and the data's are {given}. "
            "Change --data or --image-size."
        )

    def _check_integers(self, dataset: Dataset, table: Any, tokens: bool) -> None:
        for split in filter(None, (dataset.train, dataset.validation, dataset.test)):
            # A resized picture is rounded, but a token must be exact.
            for x, _ in split.batches(1024) if tokens or not split.images.resized else ():
                if np.abs(x - np.rint(x)).max() > 0.1:
                    raise ExperimentError(
                        f"{self.name} takes integers, and the data has fractions."
                    )
                if tokens and not -0.5 < x.min() <= x.max() < table.input_dim - 0.5:
                    raise ExperimentError(
                        f"{self.name} has tokens from 0 to {table.input_dim - 1}, and the data "
                        f"from {x.min():.0f} to {x.max():.0f}."
                    )

    def _read_outputs(self, model: keras.Model) -> None:
        """Tell logits from probabilities. This spoils the model's weights."""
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
        # A sigmoid or a softmax can hide in any layer or operation, so the outputs are the test.
        # Logits leave the range of probabilities once the last weights are large.
        last = [part for part in _parts(model) if _has_a_matrix(part)][-1:] or [model]
        rng, draws = np.random.default_rng(0), []
        for sign in (1, -1) * 3:
            for weight in last[0].weights:
                if "float" in weight.dtype and "variance" not in weight.name:
                    weight.assign(sign * 3 + 3 * rng.standard_normal(weight.shape))
            draws.append(keras.ops.convert_to_numpy(keras.ops.cast(model(x), "float32")))
        y = np.concatenate(draws)
        self.logits = bool((y < 0).any() or (y > 1.01).any())
        if not (self.logits or self.binary or np.allclose(y.sum(1), 1, atol=0.02)):
            raise ExperimentError(
                f"{self.name} ends in a sigmoid, which does not choose among classes. "
                "End it in a softmax or in no activation."
            )


def _size(model: keras.Model) -> tuple[int, int]:
    outputs = keras.tree.flatten([getattr(part, "output", None) for part in _parts(model)])
    shapes = (output.shape[1:] for output in outputs if output is not None)
    return count_weights(model), sum(math.prod(side or 1 for side in shape) for shape in shapes)


def _parts(layer: Any) -> list[Any]:
    """Return a model's innermost layers and operations, from its input on."""
    inner = getattr(layer, "operations", None) or getattr(layer, "layers", None)
    return [leaf for part in inner for leaf in _parts(part)] if inner else [layer]


def _has_a_matrix(part: Any) -> bool:
    learned = not isinstance(part, _SCALING_LAYERS)
    return learned and any(len(weight.shape) > 1 for weight in getattr(part, "weights", ()))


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
    if is_model_file(model):
        return _File(Path(model).expanduser(), dataset)
    return Network(model, dataset)
