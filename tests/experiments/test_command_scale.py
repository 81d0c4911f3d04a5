"""Several devices, several processes and the accelerator's path give one device's result."""

import os
import socket
import sys
import time
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from command_support import (
    curves,
    finish,
    plain_model,
    run,
    skip_plots,
    start,
    stored,
    weights,
    write_images,
)

from keras_lrr import models
from keras_lrr.experiments.training import devices, machine

ON_LOOPBACK = """
import functools, jaxlib._jax as jaxlib
jaxlib.make_gloo_tcp_collectives = functools.partial(
    jaxlib.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
import command_support, keras_lrr.models
keras_lrr.models.build = command_support.plain_model
"""
STOP_AFTER_ONE_EPOCH = """
from keras_lrr.experiments.training import loop
on_epoch_end = loop._Recorder.on_epoch_end
def stop(*arguments):
    on_epoch_end(*arguments)
    raise KeyboardInterrupt
loop._Recorder.on_epoch_end = stop
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """31 test images fill no batch and divide among no devices. SGD shows a wrong scale."""
    monkeypatch.setattr(models, "build", plain_model)
    skip_plots(monkeypatch)
    data = write_images(tmp_path / "images.npz", train=100)
    settings = ["--optimizer", "sgdm", "--weight-decay", 0.01, "--epochs", 3, "--batch-size", 24]
    return ["train", "--data", data, *settings]


def assert_close(one, other):
    np.testing.assert_allclose(curves(one), curves(other), rtol=1e-3)
    for a, b in zip(weights(one), weights(other), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.backend("tensorflow", "jax")
def test_the_batch_is_global(command, tmp_path, capsys):
    assert run(*command, "--out", tmp_path / "one") == 0
    assert run(*command, "--devices", 3, "--out", tmp_path / "three") == 0
    assert stored(tmp_path / "three")["machines"][0]["devices"] == ["cpu"] * 3
    assert_close(tmp_path / "one", tmp_path / "three")

    assert run(*command, "--devices", 3, "--batch-size", 32, "--out", tmp_path / "odd") == 2
    assert "32 cannot be shared among 3" in capsys.readouterr().err


@pytest.mark.backend("tensorflow")
def test_every_gpu_is_mirrored_by_default(monkeypatch):
    import tensorflow as tf

    cpus = tf.config.list_logical_devices("CPU")
    assert len(devices.find().names) == 1
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: cpus)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: cpus)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda device: {})
    with devices.find().scope():
        strategy = tf.distribute.get_strategy()
    assert isinstance(strategy, tf.distribute.MirroredStrategy)
    assert strategy.num_replicas_in_sync == len(cpus) > 1


@pytest.mark.backend("tensorflow", "jax")
def test_the_accelerator_path(command, tmp_path, monkeypatch):
    assert run(*command, "--out", tmp_path / "cpu") == 0
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(devices, "find", lambda count: devices.Devices(["gpu"], accelerated=True))
    assert run(*command, "--precision", "float32", "--out", tmp_path / "grouped") == 0
    assert_close(tmp_path / "cpu", tmp_path / "grouped")

    assert run(*command, "--out", tmp_path / "default") == 0
    assert stored(tmp_path / "default")["recipe"]["precision"] == "mixed_bfloat16"
    losses = [curves(tmp_path / name)[:, 1] for name in ("cpu", "default")]
    assert 0 < np.abs(losses[0] - losses[1]).max() < 0.05


@pytest.mark.backend("jax")
def test_two_processes_match_one_across_a_restart(command, tmp_path):
    def launch(prelude):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        job = ["--coordinator", address, "--processes", 2]
        return [
            start(
                *[*command, *job, "--process", index, "--out", tmp_path / f"process{index}"],
                prelude=prelude,
                JAX_COORDINATOR_BIND_ADDRESS=address,
                JAX_NUM_CPU_DEVICES="1",
                XLA_FLAGS="",
            )
            for index in range(2)
        ]

    processes = launch(ON_LOOPBACK + STOP_AFTER_ONE_EPOCH)
    try:
        assert [process.wait(120) for process in processes] == [130, 130]
        processes += launch(ON_LOOPBACK)
        for process in processes[2:]:
            assert "resuming after epoch 1" in finish(process)
    finally:
        for process in processes:
            process.kill()
            process.stdout.close()
    assert run(*command, "--out", tmp_path / "one") == 0
    assert stored(tmp_path / "process0")["machines"][0]["processes"] == 2
    assert not (tmp_path / "process1").exists()
    assert_close(tmp_path / "one", tmp_path / "process0")


@pytest.mark.backend("torch")
def test_gpu_use_is_the_mean_of_the_numbers_that_nvidia_smi_prints(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!{sys.executable}\nprint('80\\n[N/A]\\n91')\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    meter = machine.GpuMeter(gpus=1)
    deadline = time.monotonic() + 30
    while len(meter._samples) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    meter.close()
    assert meter.read() == 85.5
    assert meter.read() is None


@pytest.mark.backend("torch")
def test_precision_and_the_record_follow_the_device_in_use(command, tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        assert devices.find().names == ["cpu"]
        patch.setattr(keras.ops, "zeros", lambda _: SimpleNamespace(device=torch.device("cuda")))
        old_gpu = devices.find()
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(devices, "find", lambda count: old_gpu)
    assert run(*command, "--out", tmp_path) == 0
    record = stored(tmp_path)
    assert (record["recipe"]["precision"], record["machines"][0]["devices"]) == (
        "float32",
        ["Tesla T4"],
    )
