"""What the optimizers ask of a backend, with the answers that suit the tracing ones.

A step is written once, as ordinary code that reads and writes variables through a `Memory`.
TensorFlow and JAX trace and compile it. Torch runs it as it stands, with Python numbers for
scalars, and the operations marked "consumes" then overwrite their first argument: use only
the value that they return.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
from keras import ops

Tensor = Any
Variable = Any
Function = TypeVar("Function", bound=Callable[..., Any])


class Rows(NamedTuple):
    """A sparse gradient, in which a row may repeat."""

    values: Tensor
    indices: Tensor


class Memory:
    """One device's view of the variables during a step."""

    def __getitem__(self, variable: Variable) -> Tensor:
        """The value, widened to float32 if the variable has half precision."""
        raise NotImplementedError

    def __setitem__(self, variable: Variable, value: Tensor) -> None:
        raise NotImplementedError

    def count(self, counter: Variable, flags: Tensor) -> None:
        """Add the number of true `flags` to an integer variable."""
        self[counter] = self[counter] + ops.sum(ops.cast(flags, counter.dtype))

    def when(self, condition: Tensor, action: Callable[[], None], writes: list[Variable]) -> None:
        """Run `action`, which assigns to nothing but `writes`, only if `condition` holds."""
        raise NotImplementedError

    def in_turn(self, action: Callable[[], None], writes: list[Variable], t: Tensor) -> None:
        """Run `action` so that the next one can reuse its temporary memory."""
        action()

    def fused(self, action: Callable[[], None]) -> None:
        """Run `action` compiled, also where the step around it is not."""
        action()

    def update(self, rule: Callable[..., Any], variables: list[Variable], tensor: Tensor) -> None:
        """Set `variables` to `rule(tensor, *variables)`, which works element by element."""
        values = rule(tensor, *(self[variable] for variable in variables))
        for variable, value in zip(variables, values, strict=True):
            self[variable] = value

    def update_all(
        self, rule: Callable[..., Any], jobs: list[tuple[list[Variable], Tensor]]
    ) -> None:
        """`update` for several sets of variables, each with its tensor."""
        for variables, tensor in jobs:
            self.update(rule, variables, tensor)

    def update_rows(self, rule: Callable[..., Any], variables: list[Variable], rows: Rows) -> None:
        """`update` for a rule that changes nothing where the gradient is zero."""
        raise NotImplementedError

    def scatter(self, variables: list[Variable], flat: Tensor) -> None:
        """Assign consecutive pieces of a vector: the reverse of `Backend.join`."""
        raise NotImplementedError


StepFunction = Callable[[Memory, list[Any], Tensor, Tensor], None]


class Backend:
    #: Functions of tensors and of scalars, under NumPy's names. `keras.ops` serves TensorFlow
    #: alone, because on the other backends it turns float64 into float32.
    xp: Any = ops
    scalars: Any = ops

    # Running a step

    def entry_point(self, function: Function) -> Function:
        """Keep the framework's tracers and autograd from looking inside `function`."""
        return function

    def run(
        self,
        step: StepFunction,
        variables: list[Variable],
        arguments: tuple[list[Any], Tensor, Tensor],
        compiled: dict[Hashable, Any],
        key: Hashable,
    ) -> None:
        """Call `step(memory, gradients, rate, decay)` once for each copy of `variables`.

        It gets the gradients summed over replicas. Steps with the same `key` are
        the same computation, which may be kept in `compiled`.
        """
        raise NotImplementedError(
            "Training needs the tensorflow, jax or torch backend. "
            f"Received: backend={keras.backend.backend()!r}"
        )

    def as_gradient(self, gradient: Any, dtype: str) -> Any:
        """What a user passed, as a tensor of `dtype`. Only TensorFlow's stay sparse."""
        return ops.cast(gradient, dtype)

    def unshared(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The same values, in tensors that a step is free to overwrite."""
        return list(tensors)

    def scalar(self, value: Tensor, dtype: str) -> Tensor:
        return ops.cast(value, dtype)

    def constant(self, values: np.ndarray, dtype: str) -> Tensor:
        return ops.convert_to_tensor(np.asarray(values, dtype), dtype)

    # Shapes

    reshape = staticmethod(ops.reshape)
    stack = staticmethod(ops.stack)
    unstack = staticmethod(ops.unstack)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """All the elements in one new vector."""
        flat = [self.reshape(x, (math.prod(x.shape),)) for x in tensors]
        return self.xp.concatenate(flat)

    def pad(self, x: Tensor, extra: Sequence[int]) -> Tensor:
        """x with `extra[i]` zeros added at the end of axis i."""
        return ops.pad(x, [(0, count) for count in extra])

    def take(self, x: Tensor, indices: np.ndarray) -> Tensor:
        """The elements of a vector at `indices`."""
        return ops.take(x, indices)

    def dense(self, gradient: Any, shape: Sequence[int]) -> Tensor:
        return gradient

    def sum_repeats(self, gradient: Any) -> Any:
        """A sparse gradient with each row's sum in one of its entries, and zeros in the rest."""
        return gradient

    # Arithmetic

    sqrt = staticmethod(ops.sqrt)
    rsqrt = staticmethod(ops.rsqrt)
    at_least = staticmethod(ops.maximum)
    matmul = staticmethod(ops.matmul)
    eigh = staticmethod(ops.eigh)

    def add_scaled(self, total: Tensor, x: Tensor, scale: Tensor) -> Tensor:
        """total + scale·x. Consumes `total`."""
        return total + scale * x

    def add_product(self, total: Tensor, x: Tensor, y: Tensor, scale: Tensor = None) -> Tensor:
        """total + scale·x·y. Consumes `total`."""
        return total + (x * y if scale is None else scale * (x * y))

    def add_quotient(self, total: Tensor, x: Tensor, y: Tensor, scale: Tensor) -> Tensor:
        """total + scale·x/y. Consumes `total`."""
        return total + scale * (x / y)

    def blend(self, average: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Move `average` the fraction `weight` of the way to x. Consumes `average`."""
        return average + weight * (x - average)

    def finite_part(self, x: Tensor) -> Tensor:
        """x with zeros in place of NaN and the infinities. Consumes x."""
        return self.xp.where(self.xp.isfinite(x), x, self.xp.zeros_like(x))

    def squared_norms(self, x: Tensor, axis: tuple[int, ...]) -> Tensor:
        """The sums of squares over `axis`, which is kept with a length of 1."""
        return self.xp.sum(x * x, axis, keepdims=True)

    def group_sums(self, x: Tensor, groups: np.ndarray) -> Tensor:
        """For each element of a vector, the sum of all that have its number in `groups`."""
        return ops.take(ops.segment_sum(x, groups, int(groups.max()) + 1), groups)

    def ran_adagrad_kernel(self, g: Tensor, w: Tensor, h: Tensor, size: Tensor) -> bool:
        """Do h += g², w += size·g/√h in place if the library has one kernel for it."""
        return False

    def norm(self, x: Tensor, axis: tuple[int, ...] | None = None) -> Tensor:
        """The Euclidean norm, for entries up to about 1e23 in float32."""
        # The factor moves the squares' range up, at the price of norms below about 1e-11.
        return self.sqrt(self.xp.sum(self.xp.square(x * 2.0**-24), axis)) * 2.0**24

    def exact_matmul(self, x: Tensor, y: Tensor) -> Tensor:
        """`matmul` without the reduced precision that GPUs default to."""
        return self.matmul(x, y)

    def on_cpu(self) -> bool:
        return True

    def each_block(self, function: Callable[..., Any], *batches: Tensor) -> Any:
        """`function(*batches)`, one block at a time where that costs no speed: it saves memory."""
        if not self.on_cpu() or batches[0].shape[0] == 1 or not self._worth_a_turn(batches[0]):
            return function(*batches)
        results = self._loop(lambda blocks: function(*blocks), [x[:, None] for x in batches])
        return [x[:, 0] for x in results]

    def _worth_a_turn(self, batch: Tensor) -> bool:
        return bool(batch.shape[-1] >= 256)

    def _loop(self, function: Callable[..., Any], batches: list[Tensor]) -> Any:
        results = [function(blocks) for blocks in zip(*batches, strict=True)]
        return [self.stack(column) for column in zip(*results, strict=True)]

    def prefers_newton(self) -> bool:
        """Whether roots are faster here by matrix products than by `eigh`."""
        return False
