"""`pytorch_optimizer`'s SOAP with its defaults, in the form that `model.compile` takes."""

from typing import Any

import keras


class SOAP(keras.optimizers.Optimizer):
    def __init__(self) -> None:
        # The rate that counts is the default of the optimizer inside.
        super().__init__(learning_rate=0.0)

    def build(self, variables: Any) -> None:
        import pytorch_optimizer

        super().build(variables)
        self._inner = pytorch_optimizer.SOAP([variable.value for variable in variables])

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        if not self.built:
            self.build(trainable_variables)
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            variable.value.grad = gradient
        self._inner.step()
