"""Where training runs: the one place in `experiments` that knows the backends apart."""

import contextlib
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from keras_lrr.experiments.errors import ExperimentError

# NVIDIA's GPUs have bfloat16 from this compute capability on.
_BFLOAT16 = (8,)


class Devices:
    """One device in one process. Subclasses spread each batch over several.

    Attributes:
        names: The kind of each device in use, in all processes.
        accelerated: Whether they are GPUs or TPUs.
        has_bfloat16: Whether they compute in bfloat16 at full speed.
    """

    processes = 1
    process = 0

    def __init__(self, names: list[str], accelerated: bool, has_bfloat16: bool = True) -> None:
        self.names, self.accelerated = names, accelerated
        self.has_bfloat16 = accelerated and has_bfloat16

    @property
    def leads(self) -> bool:
        """Whether this is the process that reads and writes the results folder."""
        return self.process == 0

    def scope(self) -> AbstractContextManager[Any]:
        """Return the context in which to build and train a model."""
        return contextlib.nullcontext()

    def reseed(self, seed: int, epoch: int) -> None:
        """Start an epoch's random numbers, where their state is not among a model's variables."""

    def random_state(self) -> list[Any]:
        """Return the state of the global generators that Keras shuffles with, as plain lists."""
        _, key, *rest = np.random.get_state()
        return [np.asarray(key).tolist(), *rest]

    def set_random_state(self, state: list[Any]) -> None:
        np.random.set_state(("MT19937", *state))  # type: ignore[arg-type]

    def unify(self, model: keras.Model) -> None:
        """Give every replica the state that a checkpoint or a saved model holds."""

    def share(self, batch_size: int) -> slice:
        """Return this process's rows of a global batch."""
        size = batch_size // self.processes
        return slice(self.process * size, (self.process + 1) * size)

    def broadcast(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Return the leading process's arrays. The others pass any of the same shape and type."""
        return arrays

    def ask_leader(self, action: Callable[[], Any]) -> Any:
        """Call `action` in the leading process, and return its result, as JSON, in all of them.

        If it is refused, all of them raise: the others would otherwise wait for the leader.
        """
        try:
            reply = {"result": action() if self.leads else None}
        except (ExperimentError, OSError) as error:
            reply = {"error": str(error)}
        text = np.frombuffer(json.dumps(reply).encode(), np.uint8)
        [length] = self.broadcast([np.array(len(text), np.int32)])
        [text] = self.broadcast([np.resize(text, int(length))])
        reply = json.loads(text.astype(np.uint8).tobytes())
        if "error" in reply:
            raise ExperimentError(reply["error"])
        return reply["result"]


class _TensorFlow(Devices):
    def __init__(self, count: int | None) -> None:
        import tensorflow as tf

        gpus = tf.config.list_logical_devices("GPU")
        used = _first(gpus or tf.config.list_logical_devices("CPU"), count, bool(gpus))
        physical = tf.config.get_visible_devices("GPU")[: len(used)] if gpus else []
        details = list(map(tf.config.experimental.get_device_details, physical))
        # Several logical devices may be parts of one GPU.
        names = [each.get("device_name", "gpu") for each in details] or ["cpu"]
        capable = all(each.get("compute_capability", (0,)) >= _BFLOAT16 for each in details)
        super().__init__((names * len(used))[: len(used)], bool(gpus), capable)
        # CPU devices share their memory, and collective operations on them would fix the number
        # of replicas for the life of the process.
        reduction = None if gpus else tf.distribute.ReductionToOneDevice()
        self._strategy = tf.distribute.MirroredStrategy(used, reduction) if len(used) > 1 else None

    def scope(self) -> AbstractContextManager[Any]:
        return self._strategy.scope() if self._strategy else super().scope()

    def unify(self, model: keras.Model) -> None:
        # Each replica keeps batch-norm statistics of its own, and only the first's are saved.
        for weight in model.non_trainable_weights if self._strategy else []:
            weight.assign(keras.ops.convert_to_tensor(weight))


class _Jax(Devices):
    def __init__(self, count: int | None) -> None:
        import jax

        self.processes, self.process = jax.process_count(), jax.process_index()
        accelerated = jax.default_backend() != "cpu"
        self._used = _first(jax.devices(), count, accelerated or self.processes > 1)
        capabilities = [str(getattr(d, "compute_capability", "")).split(".")[0] for d in self._used]
        capable = all((int(major),) >= _BFLOAT16 for major in capabilities if major.isdecimal())
        super().__init__([device.device_kind for device in self._used], accelerated, capable)

    def scope(self) -> AbstractContextManager[Any]:
        if len(self._used) == 1:
            return super().scope()
        # Each process takes its own rows of every batch, so Keras must not split the data again.
        return keras.distribution.DataParallel(devices=self._used, auto_shard_dataset=False).scope()

    def broadcast(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        if self.processes == 1:
            return arrays
        from jax.experimental import multihost_utils

        return multihost_utils.broadcast_one_to_all(arrays)


class _Torch(Devices):
    def __init__(self, count: int | None) -> None:
        import torch

        if count not in (None, 1):
            raise ExperimentError("--devices above 1 needs KERAS_BACKEND=tensorflow or jax.")
        # Keras may have been told to use the CPU, or may have chosen a GPU that is not NVIDIA's.
        device = keras.ops.zeros(()).device
        if device.type == "cuda":
            capable = torch.cuda.get_device_capability(device) >= _BFLOAT16
            super().__init__([torch.cuda.get_device_name(device)], True, capable)
        else:
            super().__init__([device.type], device.type != "cpu", False)

    def random_state(self) -> list[Any]:
        import torch

        return [super().random_state(), torch.get_rng_state().tolist()]

    def set_random_state(self, state: list[Any]) -> None:
        import torch

        super().set_random_state(state[0])
        torch.set_rng_state(torch.tensor(state[1], dtype=torch.uint8, device="cpu"))

    def reseed(self, seed: int, epoch: int) -> None:
        # Keras's dropout draws from torch's global generator.
        import torch

        torch.manual_seed(np.random.SeedSequence([seed, epoch]).generate_state(1).item())


def _first(devices: list[Any], count: int | None, all_by_default: bool) -> list[Any]:
    if count is None:
        return devices if all_by_default else devices[:1]
    if not 1 <= count <= len(devices):
        raise ExperimentError(f"--devices must be from 1 to {len(devices)}. Received: {count}")
    return devices[:count]


def find(count: int | None = None) -> Devices:
    """Return `count` devices of the current backend: by default every GPU, or else the CPU."""
    kinds = {"tensorflow": _TensorFlow, "jax": _Jax, "torch": _Torch}
    backend = keras.backend.backend()
    if backend not in kinds:
        raise ExperimentError(f"{backend} cannot train. Set KERAS_BACKEND to: {', '.join(kinds)}.")
    return kinds[backend](count)


def join(coordinator: str, processes: int, process: int) -> Devices:
    """Wait for the other processes of a JAX job, and return the devices of them all."""
    if keras.backend.backend() != "jax":
        raise ExperimentError("Training across machines needs KERAS_BACKEND=jax.")
    if not 0 <= process < processes:
        raise ExperimentError(f"--process must be from 0 to {processes - 1}. Received: {process}")
    if not coordinator.rpartition(":")[2].isdigit():
        raise ExperimentError(f"--coordinator must be HOST:PORT. Received: {coordinator!r}")
    keras.distribution.initialize(coordinator, processes, process)
    return find()
