"""`compare` and the command's errors, as a user meets them."""

import json
import subprocess
import sys
from pathlib import Path

import filelock
import keras
import numpy as np
import pytest
from command_support import (
    contents,
    finish,
    only_run,
    plain_model,
    rows,
    run,
    skip_plots,
    start,
    stored,
    table_rows,
    write_images,
)
from PIL import Image

import keras_lrr
from keras_lrr import data, models
from keras_lrr.experiments.reporting import plots


@pytest.fixture
def small(tmp_path, monkeypatch):
    """The arguments of a very short run in a temporary working directory, without plots."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models, "build", plain_model)
    skip_plots(monkeypatch)
    return ["--data", write_images(tmp_path / "images.npz"), "--batch-size", 32, "--epochs", 2]


@pytest.mark.backend("jax")
def test_the_demo_reaches_95_percent_and_can_be_run_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run("compare") == 0
    [out] = (tmp_path / "runs").iterdir()
    results = rows(out / "results.csv")
    assert {row["optimizer"] for row in results} == {
        *["adamw", "auto-shampoo", "adagradw", "shampoow", "shampoow-fast", "wuc-adam"]
    }
    for row in results:
        assert 95 <= float(row["test_accuracy"]) <= 100
        assert float(row["seconds"]) > 0
        assert len(rows(out / "runs" / row["run"] / "history.csv")) == int(row["epochs"])
    printed = table_rows(output := capsys.readouterr().out)
    assert "AdamW's best test accuracy" in output.splitlines()[-1]
    assert sorted(row["Test accuracy %"] for row in printed) == sorted(
        f"{float(row['test_accuracy']):.2f}" for row in results
    )
    for name in ("curves.png", "time.png"):
        with Image.open(out / name) as image:
            assert np.asarray(image).std() > 10

    before = contents(out)
    assert run("compare") == 0
    assert capsys.readouterr().out.count("kept from before") == 6
    assert contents(out) == before


@pytest.mark.backend("jax")
def test_an_npz_trains_without_tensorflow(tmp_path):
    file = write_images(tmp_path / "images.npz")
    arguments = ["--data", file, "--epochs", 1, "--optimizers", "adagradw", "--out", tmp_path]
    finish(start("compare", *arguments, prelude="import sys; sys.modules['tensorflow'] = None"))
    assert [row["status"] for row in rows(tmp_path / "results.csv")] == ["finished"]


@pytest.mark.backend("torch")
def test_help_needs_neither_a_backend_nor_an_extra(tmp_path):
    for name in ("keras", "numpy", "PIL", "psutil", "matplotlib", "filelock"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError")
    script = Path(sys.executable).with_name("keras-lrr")
    for command in ([script], [sys.executable, "-m", "keras_lrr", "train"]):
        text = subprocess.check_output([*command, "--help"], env={"PYTHONPATH": str(tmp_path)})
        assert text.startswith(b"usage: keras-lrr")


@pytest.mark.backend("torch")
class TestOnOneBackend:
    def test_optimizers_start_alike_and_see_the_same_batches(self, small, monkeypatch):
        seen = []
        step = keras.Sequential.train_step

        def spy(model, batch):
            seen.append((batch[0].numpy().copy(), model.get_weights()[0].copy()))
            return step(model, batch)

        monkeypatch.setattr(keras.Sequential, "train_step", spy)
        assert run("compare", *small, "--optimizers", "sgd,adagradw", "--seeds", 2) == 0
        batches, kernels = (np.reshape(part, (2, 2, 6, -1)) for part in zip(*seen, strict=True))
        np.testing.assert_array_equal(batches[:, 0], batches[:, 1])
        np.testing.assert_array_equal(kernels[:, 0, 0], kernels[:, 1, 0])
        assert not np.array_equal(batches[0, 0], batches[1, 0])
        assert not np.array_equal(kernels[0, 0, 0], kernels[1, 0, 0])
        assert not np.array_equal(batches[0, 0, :3], batches[0, 0, 3:])

    def test_a_folder_grows_by_seeds_and_optimizers(self, small, tmp_path):
        assert run("compare", *small, "--optimizers", "sgd", "--out", "out") == 0
        [first] = rows(tmp_path / "out/results.csv")
        assert run("compare", *small, "--optimizers", "adam,sgd", "--seeds", 2, "--out", "out") == 0
        results = rows(tmp_path / "out/results.csv")
        assert [row["run"] for row in results] == [
            f"{name}-seed{seed}" for name in ("adam", "sgd") for seed in (0, 1)
        ]
        assert first in results

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (["--epochs", 3], "epochs 2, not 3"),
            (["--epochs", 3, "--optimizer", "adam"], "epochs 2, not 3"),
            (["--learning-rate", 0.5, "--seed", 1], "learning_rate 0.1, not 0.5"),
            (["--data", "other/images.npz"], "was run with data"),
        ],
    )
    def test_changed_settings_never_mix(self, small, tmp_path, capsys, change, message):
        (tmp_path / "other").mkdir()
        write_images(tmp_path / "other/images.npz", seed=1)
        command = ["train", *small, "--optimizer", "sgd", "--out", "out"]
        assert run(*command) == 0
        before = contents(tmp_path / "out")
        assert run(*command, *change) == 2
        assert message in capsys.readouterr().err
        assert contents(tmp_path / "out") == before

    def test_without_out_other_settings_get_another_folder(self, small, tmp_path):
        assert run("compare", *small, "--optimizers", "sgd") == 0
        assert run("compare", *small, "--optimizers", "sgd", "--epochs", 1) == 0
        results = tmp_path.glob("runs/*/results.csv")
        assert sorted(rows(file)[0]["epochs"] for file in results) == ["1", "2"]

    def test_a_file_of_the_users_is_not_overwritten(self, small, tmp_path, capsys):
        (tmp_path / "results.csv").write_text("mine")
        assert run("compare", *small, "--out", tmp_path) == 2
        assert "results.csv would be overwritten" in capsys.readouterr().err
        assert (tmp_path / "results.csv").read_text() == "mine"

    def test_a_folder_in_use_is_left_alone(self, small, tmp_path, capsys):
        with filelock.FileLock(tmp_path / ".lock"):
            assert run("compare", *small, "--out", tmp_path) == 2
        assert "Another process" in capsys.readouterr().err
        assert not (tmp_path / "runs").exists()

    def test_a_diverged_run_is_recorded_and_the_others_go_on(self, small, tmp_path, capsys):
        arguments = ["--datasets", "mnist", "--optimizers", "sgd,adam", "--seeds", 1, *small]
        # With this much L2 decay SGD multiplies the weights by 1e9 a step. Adam's step is bounded.
        extreme = ["--learning-rate", 1, "--weight-decay", 1e9, "--batch-size", 16]
        assert run("reproduce", "wuc-table3", *arguments, *extreme, "--out", "out") == 0
        results = {row["optimizer"]: row for row in rows(tmp_path / "out/results.csv")}
        assert (results["sgd"]["status"], results["sgd"]["test_accuracy"]) == ("diverged", "")
        assert results["adam"]["status"] == "finished"
        output = capsys.readouterr().out
        assert "sgd-seed0: diverged in epoch" in output
        assert "1 diverged" in table_rows(output)[0]["Notes"]

    def test_a_run_records_its_settings_and_machine_but_no_path(self, small, tmp_path):
        assert run("train", *small, "--seed", 7, "--option", "block_size=4", "--out", "out") == 0
        record = stored(tmp_path / "out")
        assert record["recipe"]["seed"] == 7
        assert record["recipe"]["precision"] == "float32"
        [machine] = record["machines"]
        assert machine["keras"] == keras.__version__
        assert machine["keras_lrr"] == keras_lrr.__version__
        assert machine["devices"] == ["cpu"]
        assert str(tmp_path) not in json.dumps(record)
        model = keras.saving.load_model(only_run(tmp_path / "out") / "model.keras")
        assert model.optimizer.get_config()["block_size"] == 4

    def test_results_never_become_data(self, small, tmp_path, monkeypatch):
        monkeypatch.setattr(plots, "draw", lambda path, *_: Image.new("L", (6, 6)).save(path))
        for i, image in enumerate(np.load("images.npz")["x_train"][:20]):
            (tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
            Image.fromarray(image[..., 0]).save(f"{'ab'[i % 2]}/{i}.png")
        before = data.load(".").fingerprint
        assert run("schedule", "StepDecay(1, 1)") == 0
        for out in ([], [], ["--out", "mine/first"], ["--out", "a"], ["--out", "."]):
            assert run("train", *small, "--optimizer", "sgd", "--data", ".", *out) == 0
            assert data.load(".").fingerprint == before

    @pytest.mark.parametrize("name", ["results.csv", "history.csv", "report.md"])
    def test_a_file_that_is_open_in_a_spreadsheet(self, small, name, monkeypatch, capsys):
        def refusing(draft, path, replace=Path.replace):
            if path.name == name and path.exists():
                raise PermissionError(13, "The file is being used by another process")
            return replace(draft, path)

        command = ["compare", *small, "--optimizers", "sgd,adam", "--out", "out"]
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", refusing)
            assert run(*command) == run(*command, "--seeds", 2) == 0
        output = capsys.readouterr()
        assert f"{name} is open in another program" in output.err
        assert table_rows(output.out)[-1]["Runs"] == "2"
        assert run(*command, "--seeds", 2) == 0
        assert [row["status"] for row in rows("out/results.csv")] == ["finished"] * 4

    def test_a_schedules_options_reach_it_under_any_optimizer(self, small, tmp_path):
        waves = ["--schedule", "warmup-cosine", "--option", "cycles=2", "--option", "beta_1=0.5"]
        assert run("train", *small, "--optimizer", "adamw", *waves, "--out", "out") == 0
        optimizer = keras.saving.load_model(only_run(tmp_path / "out") / "model.keras").optimizer
        assert optimizer.get_config()["learning_rate"]["config"]["cycles"] == 2
        assert optimizer.beta_1 == 0.5

    def test_evaluation_takes_no_larger_batch_than_training(self, small, monkeypatch):
        sizes, step = set(), keras.Sequential.test_step
        spy = lambda model, batch: sizes.add(len(batch[0])) or step(model, batch)  # noqa: E731
        monkeypatch.setattr(keras.Sequential, "test_step", spy)
        assert run("train", *small, "--optimizer", "sgd", "--validation", 40) == 0
        assert sizes == {32, 31}

    def test_a_name_is_not_a_formula(self, small, tmp_path):
        file = write_images(tmp_path / "=SUM(1,2) é.npz")
        assert run("train", *small, "--optimizer", "sgd", "--data", file, "--out", "out") == 0
        assert rows(tmp_path / "out/results.csv")[0]["data"].startswith("'=SUM(1,2) é")

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ("", "compare,train,tune,reproduce"),
            ("compare --optimizers adamw,adamx", "'adamx'. Choose from: adamw, auto-shampoo"),
            ("compare --model lenet", "'lenet'. Choose from: mlp, resnet18"),
            ("compare --data absent.npz", "absent.npz"),
            ("compare --data broken.npz", "broken.npz"),
            ("compare --epochs 0", "--epochs: must be a whole number"),
            ("compare --seed 3", "unrecognized arguments: --seed 3"),
            ("compare --epochs 1" + "0" * 400, "epochs must be at most 1,000,000"),
            ("compare --image-size 100000", "from 1 to 4096"),
            ("train --model resnet18 --image-size 1024", "GiB is free. Lower --image-size"),
            ("compare --seeds 99999999999", "at most 1000"),
            ("tune --trials 5000", "trials must be at most 1025"),
            ("train --optimizer wuc-adam --learning-rate 1e-5", "--max-learning-rate"),
            ("compare --seeds 1.5", "--seeds: must be a whole number"),
            ("compare --validation -1", "validation must be 0 or more"),
            ("compare --augmentation mirror", "Choose from: none"),
            ("compare --precision int8", "Choose from: float32"),
            ("compare --devices 2", "KERAS_BACKEND"),
            ("compare --process 0", "together"),
            ("compare --out broken.npz", "broken.npz"),
            ("train --model vgg11", "at least 32"),
            ("train --learning-rate nan", "learning_rate must be 0 or more"),
            ("train --warmup-epochs 40", "warmup_epochs must be below epochs"),
            ("train --schedule step --step-epochs 0", "step_epochs must be above 0"),
            ("train --optimizer wuc-adam --learning-rate 1", "max_learning_rate"),
            ("train --optimizer wuc-adam --schedule step", "owns its schedule"),
            ("train --max-learning-rate 1", "only for the warmup-cosine schedule"),
            ("train --step-epochs 3", "only for the step schedule"),
            ("train --option blocks=3", "blocks"),
            ("train --option block_size", "NAME=VALUE"),
            ("train --option learning_rate=1", "--learning-rate"),
            ("reproduce table9", "Choose from: lrr-table1"),
            ("reproduce lrr-table1 --models vgg11", "Choose from: resnet18, resnet50"),
            ("reproduce wuc-table3 --models mlp --datasets cifar10", "No run"),
            ("reproduce lrr-table3 --data digits", "cifar100 or cifar10"),
            ("report .", "holds no runs"),
        ],
    )
    def test_bad_input_gives_one_line(self, tmp_path, monkeypatch, capsys, arguments, message):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "broken.npz").write_text("not an archive")
        assert run(*arguments.split()) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert message in line
        assert list(map(str, contents(tmp_path))) == ["broken.npz"]

    @pytest.mark.parametrize("module", ["sklearn.datasets", "matplotlib.figure", "filelock"])
    def test_a_missing_extra_gives_one_line(self, tmp_path, monkeypatch, capsys, module):
        monkeypatch.setitem(sys.modules, module, None)
        assert run("compare", "--out", tmp_path) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert "keras-lrr[" in line
        assert not contents(tmp_path)
