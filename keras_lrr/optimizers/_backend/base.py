"""What the optimizers ask of a backend, with the answers that suit the tracing ones.

A step is written once, as ordinary code that reads and writes variables through a `State`.
TensorFlow and JAX trace and compile it. Torch runs it as it stands, with Python numbers for
scalars, and so does NumPy for the parts in `State.on_host`. The operations marked "consumes" then
overwrite their first argument: use only the value that they return.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
from keras import ops

Tensor = Any
Variable = Any
Function = TypeVar("Function", bound=Callable[..., Any])

#: A value that no count of steps ever has, though XLA cannot know that.
NEVER = -(2**30)


class Rows(NamedTuple):
    """A sparse gradient, in which a row may repeat."""

    values: Tensor
    indices: Tensor


def is_vector(x: Tensor) -> bool:
    return len(getattr(x, "shape", ())) > 0


def real(gradient: Any) -> Any:
    """Return the gradient, unless a cast would silently drop its imaginary part."""
    if "complex" in str(getattr(gradient, "dtype", "")):
        raise ValueError(f"Gradients must be real. Received: dtype={gradient.dtype}")
    return gradient


class State:
    """One device's view of the variables during a step."""

    def __getitem__(self, variable: Variable) -> Tensor:
        """The value, widened to float32 if the variable has half precision."""
        raise NotImplementedError

    def __setitem__(self, variable: Variable, value: Tensor) -> None:
        raise NotImplementedError

    def count(self, counter: Variable, flags: Tensor) -> None:
        """Add the number of true `flags` to an integer variable."""
        self[counter] = self[counter] + ops.sum(ops.cast(flags, counter.dtype))

    def counts(self, counter: Variable, iterations: Tensor) -> Tensor:
        """Return the counts of updates, as a vector for `Backend.scalars`."""
        return self[counter]

    def advance(self, counter: Variable, iterations: Tensor, steps: int | np.ndarray) -> None:
        """Add `steps` to the counts of updates."""
        self[counter] = self.counts(counter, iterations) + np.asarray(steps, counter.dtype)

    def sharing_a_rule(
        self, counter: Variable, positions: list[int], joined: bool
    ) -> list[list[int]]:
        """Group the weights that one rule can update, whether `joined` in one vector or not."""
        return [positions] if joined else [[i] for i in positions]

    def when(self, condition: Tensor, action: Callable[[], None], writes: list[Variable]) -> None:
        """Run `action`, which assigns to nothing but `writes`, only if `condition` holds."""
        if condition:
            action()

    def sequentially(
        self, action: Callable[[], None], writes: list[Variable], count: Tensor
    ) -> None:
        """Run `action` so that the next one can reuse its temporary memory.

        `count` is any count of steps.
        """
        action()

    def on_host(
        self,
        action: Callable[..., None],
        inputs: Sequence[Any],
        reads: list[Variable],
        writes: list[Variable],
    ) -> None:
        """Call `action(state, *inputs)`, in NumPy. It needs `Backend.shares_memory_with_host`.

        It uses no tensors but those in `inputs`, and no variables but `reads` and `writes`.
        """
        raise NotImplementedError

    def once_for_all(self, action: Callable[[], None]) -> None:
        """Run `action`, whose results are the same on every replica, without repeating its work."""
        action()

    def shared(self, function: Callable[..., Any], *batches: Tensor) -> Sequence[Tensor]:
        """Return `function(*batches)`, of which each replica computes its share of the blocks."""
        return function(*batches)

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

    def ran_momentum_kernels(self, variables: list[Variable], u: Tensor, *factors: Tensor) -> bool:
        """Take `Averaging.step` in place, if the library's own kernels are the faster way.

        The factors are scalars, and `gather` must be 0 if `u` is not finite.
        """
        return False

    def scatter(self, variables: list[Variable], flat: Tensor) -> None:
        """Assign consecutive pieces of a vector: the reverse of `Backend.join`."""
        sizes = [math.prod(variable.shape) for variable in variables]
        for variable, piece in zip(variables, self.pieces(flat, sizes), strict=True):
            self[variable] = self._reshape(piece, variable.shape)

    def rows(self, tensors: Sequence[Tensor], indices: Sequence[int]) -> list[list[Tensor]]:
        """For each index, return that row of every tensor. A scalar stands for equal rows."""
        return [
            [
                self._reshape(self._slice(x, i, 1), x.shape[1:]) if is_vector(x) else x
                for x in tensors
            ]
            for i in self._hidden_rows(indices)
        ]

    def pieces(self, x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Return consecutive pieces of x, which have these lengths along its first axis."""
        starts = self._hidden_starts([0, *itertools.accumulate(sizes[:-1])])
        return [self._slice(x, start, size) for start, size in zip(starts, sizes, strict=True)]

    def spread(
        self, vectors: Sequence[Tensor], owners: list[int], sizes: list[int]
    ) -> list[Tensor]:
        """Return each vector's entries for `owners`, repeated for the owners' elements."""
        indices = np.repeat(np.array(owners, "int32"), sizes)
        return [self._take(x, indices) if is_vector(x) else x for x in vectors]

    # On a CPU, XLA compiles each distinct kernel once. With constant offsets, the kernels of layers
    # that are otherwise alike would all differ, and compiling would grow with depth. These return
    # the same numbers in a form that it cannot see through, where that saves time.

    def _hidden_rows(self, indices: Sequence[int]) -> Sequence[Tensor]:
        return indices

    def _hidden_starts(self, starts: Sequence[int]) -> Sequence[Tensor]:
        return starts

    def _slice(self, x: Tensor, start: Tensor, size: int) -> Tensor:
        return x[start : start + size]

    _take: Callable[[Tensor, np.ndarray], Tensor]
    _reshape: Callable[[Tensor, Sequence[int]], Tensor]


StepFunction = Callable[[State, list[Any], Tensor, Tensor], None]
#: New blocks, and a flag for each that is shaped (blocks, 1, 1).
Blocks = tuple[Tensor, Tensor]
BlockFunction = Callable[..., Blocks]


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
        """Call `step(state, gradients, rate, decay)` once for each copy of `variables`.

        It gets the gradients summed over replicas. Steps with the same `key` are
        the same computation, which may be kept in `compiled`.
        """
        raise NotImplementedError(
            "Training needs the tensorflow, jax or torch backend. "
            f"Received: backend={keras.backend.backend()!r}"
        )

    def is_tracing(self, gradients: list[Any]) -> bool:
        """Return whether the step is becoming part of a function that the caller compiles."""
        return False

    def check_distribution(self) -> None:
        """Raise if the step would be wrong under the way in which training is distributed."""

    def outside_graphs(self, action: Callable[[], Any]) -> None:
        """Run `action` now, even while a function is being traced."""
        action()

    def creating_state(self) -> AbstractContextManager[Any]:
        """Return the context in which to make a variable."""
        return contextlib.nullcontext()

    def layout_for(self, shape: Sequence[int], weights: Sequence[Variable]) -> Any:
        """Return a layout that shards state of this shape over the devices that shard `weights`."""
        return None

    def beside(self, variable: Variable) -> AbstractContextManager[Any]:
        """Return a context in which new variables are placed on this one's device."""
        return contextlib.nullcontext()

    def full_precision(self) -> AbstractContextManager[Any]:
        """Return a context in which `matmul` ignores any global setting that lowers precision."""
        return contextlib.nullcontext()

    def as_gradient(self, gradient: Any, dtype: str) -> Any:
        """What a user passed, as a tensor of `dtype`. Only TensorFlow's stay sparse."""
        return ops.cast(real(gradient), dtype)

    def unshared(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The same values, in tensors that a step is free to overwrite."""
        return list(tensors)

    def scalar(self, value: Tensor, dtype: str) -> Tensor:
        return ops.cast(value, dtype)

    def constant(self, values: np.ndarray, dtype: str) -> Tensor:
        return ops.convert_to_tensor(np.asarray(values, dtype), dtype)

    def eye(self, size: int, dtype: str) -> Tensor:
        """Return an identity matrix that is computed, since graphs copy a constant many times."""
        return self.xp.eye(size, dtype=dtype)

    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor:
        return self.xp.zeros(shape, dtype)

    def cast(self, values: Tensor, dtype: str) -> Tensor:
        """Return a tensor of `dtype`, from a tensor or from a result of `scalars`."""
        return self.scalar(values, dtype)

    def like(self, value: Tensor, other: Tensor) -> Tensor:
        """Return a scalar tensor as a coefficient of the same type as `other`."""
        return self.cast(value, keras.backend.standardize_dtype(other.dtype))

    # Each weight has its own count of updates, and so its own coefficients.

    def counts_as_floats(self, counts: Tensor, dtype: str) -> Tensor:
        return self.scalar(counts, dtype)

    def surely_false(self, flags: Tensor) -> bool:
        """Return True if no flag is set, where that is known without running the step."""
        return isinstance(flags, np.ndarray) and not flags.any()

    def needed_at_first(self, value: float, t: Tensor) -> float:
        """Return `value`, or 0 after the first update if that saves `raise_to` a pass."""
        return value

    # Shapes

    reshape = staticmethod(ops.reshape)
    stack = staticmethod(ops.stack)
    unstack = staticmethod(ops.unstack)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """All the elements in one new vector."""
        flat = [self.reshape(x, (math.prod(x.shape),)) for x in tensors]
        return self.xp.concatenate(flat)

    def add_to_diagonals(self, x: Tensor, amounts: Tensor) -> Tensor:
        """x + amounts·I for the matrices in the last two axes.

        `amounts` has x's rank, with a length of 1 in the last axis but one. Consumes x.
        """
        return x + amounts * self.eye(x.shape[-1], keras.backend.standardize_dtype(x.dtype))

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
    #: Never in a reduced precision, such as the TF32 that GPUs default to.
    matmul = staticmethod(ops.matmul)
    #: A matrix whose decomposition fails gives NaN.
    eigh = staticmethod(ops.eigh)

    def eigh_above(self, matrices: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
        """`eigh` for matrices with no eigenvalue below `floor`. It may omit those equal to it."""
        return self.eigh(matrices)

    def add_matmul(self, total: Tensor, x: Tensor, y: Tensor, scale: Tensor) -> Tensor:
        """total + scale·x·y for batches of matrices. Consumes `total`."""
        return self.add_scaled(total, self.matmul(x, y), scale)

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

    def raise_to(self, x: Tensor, least: Tensor) -> Tensor:
        """`at_least` for an x that is not negative. Consumes x."""
        return self.at_least(x, least)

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

    def on_cpu(self) -> bool:
        return True

    def shares_memory_with_host(self) -> bool:
        """Return whether `State.on_host` would save compiling here, and move no memory."""
        return False

    def each_block(self, function: BlockFunction, old: Tensor, *batches: Tensor) -> Blocks:
        """`function(old, *batches)`, a block at a time where that costs no speed, to save memory.

        Consumes `old`, which the new blocks replace.
        """
        if not self.on_cpu() or old.shape[0] == 1 or not self._loops_over(old):
            return function(old, *batches)

        def turn(i: Tensor, blocks: Tensor, flags: Tensor) -> Blocks:
            new, flag = function(*(self._block(x, i) for x in (blocks, *batches)))
            return self._with_block(blocks, i, new), self._with_block(flags, i, flag)

        flags = self.constant(np.zeros((old.shape[0], 1, 1)), "bool")
        return self._loop(turn, old, flags)

    def _loops_over(self, batch: Tensor) -> bool:
        return bool(batch.shape[-1] >= 256)

    def _loop(self, turn: Callable[..., Blocks], blocks: Tensor, flags: Tensor) -> Blocks:
        for i in range(blocks.shape[0]):
            blocks, flags = turn(i, blocks, flags)
        return blocks, flags

    def _block(self, x: Tensor, i: Tensor) -> Tensor:
        return x[i : i + 1]

    def _with_block(self, x: Tensor, i: Tensor, block: Tensor) -> Tensor:
        x[i : i + 1] = block
        return x

    def prefers_newton(self) -> bool:
        """Whether roots are faster here by matrix products than by `eigh`."""
        return False
