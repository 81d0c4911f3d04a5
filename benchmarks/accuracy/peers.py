"""Keras's Muon and ScheduleFreeAdamW, with what their authors' versions do and Keras's do not."""

from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

from keras_lrr.optimizers._blocking import as_matrix


class Muon(keras.optimizers.Muon):
    """Also orthogonalises convolution and attention kernels, which Keras hands to AdamW."""

    def _should_use_adamw(self, variable: Any) -> bool:
        spared = any(word in variable.path for word in ("embedding", "logits", "bias"))
        return spared or as_matrix(variable.shape) is None

    def zeropower_via_newtonschulz5(self, x: Any, steps: int) -> Any:
        matrix = ops.reshape(x, as_matrix(x.shape))
        matrix = super().lr_adjust(super().zeropower_via_newtonschulz5(matrix, steps))
        return ops.reshape(matrix, x.shape)

    def lr_adjust(self, x: Any) -> Any:
        return x


class ScheduleFreeAdamW(keras.optimizers.ScheduleFreeAdamW):
    """Decays the stepped sequence z, where Keras decays the average, and can swap that in."""

    def _apply_weight_decay(self, variables: Any) -> None:
        for y in variables:
            change = ops.convert_to_tensor(y) * (self.weight_decay * self.learning_rate)
            self.assign_sub(self._momentums[self._get_variable_index(y)], change)
            # This leaves the average, which Keras recovers from y and z, as it was.
            self.assign_sub(y, (1 - self.beta_1) * change)

    def swap_in_average(self, model: keras.Model, batches: Iterable[Any]) -> None:
        """Give the model the averaged weights, and batch-norm statistics that fit them."""
        for y, z in zip(model.trainable_weights, self._momentums, strict=True):
            y.assign((y.numpy() - (1 - self.beta_1) * z.numpy()) / self.beta_1)
        if model.non_trainable_weights:
            for x, _ in batches:
                model(x, training=True)
