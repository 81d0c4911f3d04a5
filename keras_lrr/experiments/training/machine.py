"""What a run records about the machine: versions, hardware and GPU use."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import threading
from pathlib import Path
from statistics import fmean
from typing import Any

import keras

import keras_lrr
from keras_lrr.experiments.training.devices import Devices

_NUMBERS = list(map(str, range(64)))


def describe(devices: Devices) -> dict[str, Any]:
    """Return versions and hardware, with nothing that identifies the machine or its user."""
    import psutil

    packages = ("keras", keras.backend.backend(), "numpy")
    return {
        "python": platform.python_version(),
        "keras_lrr": keras_lrr.__version__,
        **{name: str(sys.modules[name].__version__) for name in packages},
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _processor(),
        "cores": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "devices": devices.names,
        "processes": devices.processes,
    }


def _processor() -> str:
    # On Linux, platform.processor() is empty or only the architecture.
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


class GpuMeter:
    """Samples how busy the first `gpus` GPUs are. Without nvidia-smi it has no readings."""

    def __init__(self, gpus: int) -> None:
        self._samples: list[int] = []
        self._sampler: subprocess.Popen[bytes] | None = None
        if not gpus:
            return
        command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        command += ["-lms", "250"]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        command += ["-i", ",".join((visible.split(",") if visible else _NUMBERS)[:gpus])]
        with contextlib.suppress(OSError):
            self._sampler = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            threading.Thread(target=self._listen, args=[self._sampler.stdout], daemon=True).start()

    def _listen(self, output: Any) -> None:
        with output:
            for line in output:
                if line.strip().isdigit():
                    self._samples.append(int(line))

    def read(self) -> float | None:
        """Return the mean use in percent since the last reading."""
        samples, self._samples = self._samples, []
        return round(fmean(samples), 1) if samples else None

    def close(self) -> None:
        """Stop sampling."""
        if self._sampler:
            self._sampler.kill()
            self._sampler.wait()
