"""Things to time. Each can take some steps and wait for them to finish."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_lrr
from benchmarks.step.workloads import Workload
from keras_lrr.optimizers._matrix.layout import as_blocks, as_matrix

BACKEND = keras.backend.backend()
# Not from an instance, which would start TensorFlow before its logical devices are set.
SHAMPOO = {k: p.default for k, p in inspect.signature(keras_lrr.ShampooW).parameters.items()}

OPTIMIZERS: dict[str, Callable[[], keras.Optimizer]] = {
    "AdamW": keras.optimizers.AdamW,
    "Adam": keras.optimizers.Adam,
    "AdaGradW": keras_lrr.AdaGradW,
    "ShampooW": lambda: keras_lrr.ShampooW(1e-3),
    "AutoShampoo": keras_lrr.AutoShampoo,
    "WuCAdam": lambda: keras_lrr.WuCAdam(max_learning_rate=1e-3, total_steps=10**5),
    "RAdam": keras_lrr.RAdam,
    "AdaBelief": keras_lrr.AdaBelief,
}


def _wait(tensor: Any) -> None:
    if BACKEND == "jax":
        tensor.block_until_ready()
    else:
        ops.convert_to_numpy(ops.ravel(tensor)[:1])


def _random(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(tuple(shape), "float32") * np.float32(0.01)


def _counters(optimizer: keras.Optimizer) -> list[int]:
    return [i for i, v in enumerate(optimizer.variables) if v.name in ("iteration", "updates")]


def set_counters(optimizer: keras.Optimizer, taken: int) -> None:
    for counter in (optimizer.variables[i] for i in _counters(optimizer)):
        counter.assign(np.full(counter.shape, taken))


class Contender:
    #: Whether some steps gather statistics or take roots.
    periodic = False
    #: The steps after which its ordinary work repeats.
    cycle = SHAMPOO["statistics_interval"]
    #: The fewest steps that it can take at once.
    group = 1
    round_seconds = 0.1

    def advance(self, steps: int) -> None:
        raise NotImplementedError

    def seek(self, taken: int) -> None:
        """Go on as if `taken` steps had been taken."""

    def seconds(self, steps: int) -> float:
        start = time.perf_counter()
        self.advance(steps)
        return time.perf_counter() - start


class Apply(Contender):
    """The optimizer alone, compiled the way that the backend's `fit` compiles it."""

    def __init__(self, name: str, model: keras.Model, strategy: Any, gpu: bool) -> None:
        self.periodic, self.cycle = name == "ShampooW", 16 if name == "AutoShampoo" else self.cycle
        with strategy.scope() if strategy else contextlib.nullcontext():
            self.optimizer = optimizer = OPTIMIZERS[name]()
            self.weights = weights = [keras.Variable(w.numpy()) for w in model.trainable_weights]
            optimizer.build(weights)
        gradients = [ops.array(_random(w.shape)) for w in weights]
        if BACKEND == "jax":
            import jax

            # Inputs and outputs in one order, as in `fit`, or XLA copies between the buffers.
            step = jax.jit(
                lambda state, g: optimizer.stateless_apply(state[1], g, state[0]), donate_argnums=0
            )
            self.state = [w.value for w in weights], [v.value for v in optimizer.variables]

            def advance() -> None:
                self.state = step(self.state, gradients)

            self.step = advance
        elif BACKEND == "tensorflow":
            import tensorflow as tf

            if "embedding" in model.trainable_weights[0].path:
                rows = np.random.default_rng(0).integers(0, weights[0].shape[0], 4096, "int32")
                values = ops.array(_random((len(rows), weights[0].shape[1])))
                gradients[0] = tf.IndexedSlices(
                    values, ops.array(rows), ops.array(weights[0].shape)
                )
            run = (strategy or tf.distribute.get_strategy()).run
            # Captured, since passing hundreds of arguments costs more than some whole steps.
            self.step = tf.function(
                lambda: run(lambda: optimizer.apply(gradients, weights)),
                autograph=False,
                jit_compile=gpu and not strategy,
            )
        else:
            import torch

            self.step = torch.no_grad()(lambda: optimizer.apply(gradients, weights))

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            self.step()
        _wait(self.state[0][-1] if BACKEND == "jax" else self.weights[-1].value)

    def seek(self, taken: int) -> None:
        if BACKEND == "jax":
            for i in _counters(self.optimizer):
                self.state[1][i] = self.state[1][i] * 0 + taken
        else:
            set_counters(self.optimizer, taken)


class Fit(Contender, keras.callbacks.Callback):
    """Whole steps of `model.fit`, timed from inside so that its set-up does not count."""

    def __init__(self, name: str, workload: Workload, strategy: Any, gpu: bool) -> None:
        keras.callbacks.Callback.__init__(self)
        self.periodic, self.batch = name == "ShampooW", 128 if gpu else workload.cpu_batch
        self.group, self.round_seconds = (10, 1.0) if gpu else (1, 0.3)
        with strategy.scope() if strategy else contextlib.nullcontext():
            self.network = workload.build()
            self.network.compile(
                OPTIMIZERS[name](),
                keras.losses.SparseCategoricalCrossentropy(from_logits=True),
                steps_per_execution=self.group,
            )
        self.optimizer = self.network.optimizer
        self.workload = workload

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.elapsed = time.perf_counter() - self.start

    def seconds(self, steps: int) -> float:
        rows = math.ceil(steps / self.group) * self.group * self.batch
        x, y = self.workload.data(self.network, rows)
        self.network.fit(x, y, self.batch, shuffle=False, verbose=0, callbacks=[self])
        return self.elapsed

    def seek(self, taken: int) -> None:
        set_counters(self.optimizer, taken)


class TorchPeer(Contender):
    """Torch's fused AdamW, SOAP as it comes, or ScalableShampoo with our blocks and intervals."""

    def __init__(self, name: str, model: keras.Model, gpu: bool) -> None:
        import torch

        self.periodic, self.parameters = name == "ScalableShampoo", []
        for weight in model.trainable_weights:
            shape, device = as_matrix(weight.shape) or weight.shape, "cuda" if gpu else "cpu"
            parameter = torch.tensor(weight.numpy().reshape(shape), device=device)
            parameter.grad = torch.tensor(_random(shape), device=device)
            self.parameters.append(parameter)
        if name == "SOAP":
            from pytorch_optimizer import SOAP

            self.optimizer = SOAP(self.parameters)
            return
        if not self.periodic:
            self.optimizer = torch.optim.AdamW(self.parameters, fused=True)
            return
        from pytorch_optimizer import ScalableShampoo

        self.optimizer = ScalableShampoo(
            self.parameters,
            weight_decay=SHAMPOO["weight_decay"],
            decoupled_weight_decay=True,
            start_preconditioning_step=1,
            preconditioning_compute_steps=SHAMPOO["root_interval"],
            statistics_compute_steps=SHAMPOO["statistics_interval"],
            block_size=SHAMPOO["block_size"],
            shape_interpretation=False,
            # Its cheapest settings.
            graft_type=0,
            nesterov=False,
        )

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            self.optimizer.step()
        self.parameters[-1].sum().item()

    def seek(self, taken: int) -> None:
        if self.periodic:
            self.optimizer.param_groups[0]["step"] = taken


class BareProducts(Contender):
    """Only the products that ShampooW's rule needs, on ready-cut blocks, on this backend."""

    def __init__(self, model: keras.Model, gpu: bool) -> None:
        pairs = []
        for matrix in filter(None, (as_matrix(w.shape) for w in model.trainable_weights)):
            for length, other in (matrix, matrix[::-1]):
                if (side := as_blocks(length, SHAMPOO["block_size"])).size > 1:
                    shapes = [(side.blocks, side.size, n) for n in (side.size, other)]
                    pairs.append([ops.array(_random(shape)) for shape in shapes])
        steps: list[Any] = [
            lambda pairs: [root @ g for root, g in pairs],
            lambda pairs: [g @ ops.swapaxes(g, 1, 2) for _, g in pairs],
        ]
        if BACKEND == "jax":
            import jax

            steps = [jax.jit(step) for step in steps]
        elif BACKEND == "tensorflow":
            import tensorflow as tf

            steps = [tf.function(step, autograph=False, jit_compile=gpu) for step in steps]
        self.pairs, (self.precondition, self.gram) = pairs, steps

    def advance(self, steps: int) -> None:
        for taken in range(steps):
            if taken % SHAMPOO["statistics_interval"] == 0:
                self.gram(self.pairs)
            last = self.precondition(self.pairs)[-1]
        _wait(last)
