"""A run that is stopped continues to the result of one that is not."""

import shutil
import threading
import time

import keras
import numpy as np
import pytest
from command_support import (
    HERE,
    curves,
    only_run,
    plain_model,
    rows,
    run,
    skip_plots,
    start,
    stored,
    weights,
    write_images,
)

from keras_lrr import models
from keras_lrr.experiments.training import checkpoint, loop


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Shuffling and augmentation add their randomness to that of dropout."""
    skip_plots(monkeypatch)
    data = write_images(tmp_path / "images.npz")
    return ["train", "--data", data, "--batch-size", 32, "--augmentation", "pad-crop-flip"]


def small_model(name, input_shape, classes):
    hidden = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    layers = [keras.layers.Flatten(), *hidden, keras.layers.Dense(classes)]
    return keras.Sequential([keras.Input(input_shape), *layers])


def interrupt_after(monkeypatch, epochs, arguments):
    save = checkpoint.Saver.save

    def save_then_stop(saver, model, record, extras):
        save(saver, model, record, extras)
        if len(record.history) == epochs:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Saver, "save", save_then_stop)
        assert run(*arguments) == 130


def assert_same(one, other):
    np.testing.assert_array_equal(curves(one), curves(other))
    for a, b in zip(weights(one), weights(other), strict=True):
        np.testing.assert_array_equal(a, b)
    assert stored(one)["test_accuracy"] == stored(other)["test_accuracy"]


def test_an_interrupted_run_resumes_exactly(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(models, "build", small_model)
    command += ["--optimizer", "shampoow", "--epochs", 4, "--validation", 16]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run(*command, "--out", whole) == 0
    interrupt_after(monkeypatch, 3, [*command, "--out", broken])
    assert stored(broken)["status"] == "unfinished"
    timings = [epoch["seconds"] for epoch in rows(only_run(broken) / "history.csv")]
    assert run(*command, "--out", broken) == 0
    assert "resuming after epoch 3" in capsys.readouterr().out
    assert_same(whole, broken)
    assert [epoch["seconds"] for epoch in rows(only_run(broken) / "history.csv")][:3] == timings
    assert not (only_run(broken) / checkpoint.FILE).exists()


@pytest.mark.backend("tensorflow", "jax")
def test_a_run_on_two_devices_resumes_exactly(command, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "build", small_model)
    command += ["--optimizer", "sgd", "--epochs", 2, "--devices", 2]
    assert run(*command, "--out", tmp_path / "whole") == 0
    interrupt_after(monkeypatch, 1, [*command, "--out", tmp_path / "broken"])
    assert run(*command, "--out", tmp_path / "broken") == 0
    assert_same(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.backend("jax")
def test_a_process_killed_while_it_writes_resumes_exactly(command, tmp_path, capsys):
    command += ["--optimizer", "wuc-adam", "--epochs", 12]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    # The second checkpoint stops half written, and the process waits there to be killed.
    stall = f"""
import numpy, pathlib, time
savez = numpy.savez
def stalling(path, *arrays, **named):
    if path.with_name("{checkpoint.FILE}").exists():
        path.write_bytes(b"PK half a file")
        pathlib.Path({str(tmp_path / "stalled")!r}).touch()
        time.sleep(300)
    savez(path, *arrays, **named)
numpy.savez = stalling
"""
    process = start(*command, "--out", killed, prelude=stall)
    try:
        assert run(*command, "--out", whole) == 0
        while not (tmp_path / "stalled").exists():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        assert run(*command, "--out", killed) == 2
        assert "Another process" in capsys.readouterr().err
    finally:
        process.kill()
        process.communicate()
    assert run(*command, "--out", killed) == 0
    assert "resuming after epoch" in capsys.readouterr().out
    assert_same(whole, killed)


@pytest.mark.backend("torch")
class TestOnOneBackend:
    @pytest.fixture
    def command(self, command, monkeypatch):
        monkeypatch.setattr(models, "build", plain_model)
        return [*command, "--optimizer", "adam", "--epochs", 3]

    def test_a_stop_after_the_last_epoch(self, command, tmp_path, monkeypatch):
        assert run(*command, "--out", tmp_path / "whole") == 0
        interrupt_after(monkeypatch, 3, [*command, "--out", tmp_path / "broken"])
        assert run(*command, "--out", tmp_path / "broken") == 0
        assert_same(tmp_path / "whole", tmp_path / "broken")

    def test_bfloat16_variables(self, command, tmp_path, monkeypatch):
        layers = [keras.layers.Flatten(), keras.layers.Dense(3, dtype="bfloat16")]
        keras.Sequential([keras.Input((6, 6, 1)), *layers]).save(tmp_path / "net.keras")
        command += ["--model", tmp_path / "net.keras", "--optimizer", "adagradw"]
        assert run(*command, "--out", tmp_path / "whole") == 0
        interrupt_after(monkeypatch, 1, [*command, "--out", tmp_path / "broken"])
        assert run(*command, "--out", tmp_path / "broken") == 0
        assert_same(tmp_path / "whole", tmp_path / "broken")

    def test_a_run_that_release_0_2_0_left_unfinished(self, tmp_path, monkeypatch, capsys):
        """That release, had it gone on, would have ended with this loss."""
        skip_plots(monkeypatch)
        monkeypatch.setattr(models, "build", plain_model)
        out = shutil.copytree(HERE / "format1-unfinished", tmp_path / "out")
        arguments = ["--data", write_images(tmp_path / "images.npz"), "--batch-size", 32]
        assert run("train", *arguments, "--epochs", 6, "--out", out) == 0
        assert "resuming after epoch 3" in capsys.readouterr().out
        assert stored(out)["recipe"]["options"] == {"block_size": 128, "epsilon": 1e-4}
        assert stored(out)["test_loss"] == pytest.approx(1.0587, rel=1e-3)

    def test_a_damaged_checkpoint_is_named_and_kept(self, command, tmp_path, monkeypatch, capsys):
        interrupt_after(monkeypatch, 1, [*command, "--out", tmp_path])
        file = only_run(tmp_path) / checkpoint.FILE
        file.write_bytes(file.read_bytes()[:200])
        assert run(*command, "--out", tmp_path) == 2
        assert f"Cannot resume from {file}" in capsys.readouterr().err
        assert file.stat().st_size == 200

    def test_a_full_disk_stops_the_run(self, command, tmp_path, monkeypatch, capsys):
        def full(*_, **__):
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(np, "savez", full)
        assert run(*command, "--out", tmp_path) == 2
        assert "No space left" in capsys.readouterr().err

    def test_a_slow_disk_does_not_hold_training_up(self, command, tmp_path, monkeypatch):
        trained, written, savez = threading.Event(), [], np.savez
        on_epoch_end = loop._Recorder.on_epoch_end

        def slow(*arrays, **texts):
            written.append(trained.wait(30))
            savez(*arrays, **texts)

        def note(recorder, epoch, logs):
            on_epoch_end(recorder, epoch, logs)
            if epoch == 5:
                trained.set()

        monkeypatch.setattr(np, "savez", slow)
        monkeypatch.setattr(loop._Recorder, "on_epoch_end", note)
        assert run(*command, "--epochs", 6, "--out", tmp_path) == 0
        assert written in ([True], [True, True])
