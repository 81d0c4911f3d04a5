"""`tune`, and the guide's settings in `compare` and `train`."""

import json

import keras
import numpy as np
import pytest
from command_support import (
    contents,
    plain_model,
    rows,
    run,
    skip_plots,
    stored,
    table_rows,
    write_images,
)

import keras_lrr
from keras_lrr import data, models
from keras_lrr.experiments.config import guide, optimizers, registry
from keras_lrr.experiments.training import loop, network

pytestmark = pytest.mark.backend("torch")


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models, "build", plain_model)
    skip_plots(monkeypatch)
    return ["--data", write_images("images.npz", train=160), "--batch-size", 48, "--epochs", 4]


def pasted(output):
    scope = {"keras": keras, "keras_lrr": keras_lrr}
    exec(output.splitlines()[-1], scope)
    return scope["optimizer"]


def test_it_prints_the_best_full_run_and_stops_poor_trials(small, tmp_path, capsys):
    assert run("tune", *small, "--trials", 8, "--option", "momentum=0.5", "--out", "out") == 0
    results = rows(tmp_path / "out/results.csv")
    full = [row for row in results if row["epochs"] == "4"]
    assert len(results) - len(full) == 8 and 1 < len(full) < 8
    assert len({row["learning_rate"] for row in results}) > 3
    assert not any(row["test_accuracy"] for row in results)
    output = capsys.readouterr().out
    optimizer = pasted(output)
    schedule = optimizer.get_config()["learning_rate"]["config"]
    [chosen] = [
        row
        for row in full
        if float(row["learning_rate"]) == schedule["initial_learning_rate"]
        and float(row["weight_decay"]) == optimizer.weight_decay
    ]
    assert float(chosen["validation_accuracy"]) == max(
        float(r["validation_accuracy"]) for r in full
    )
    assert (schedule["total_steps"], optimizer.momentum) == (12, 0.5)
    assert run("report", "out") == 0
    assert len(table_rows((tmp_path / "out/report.md").read_text())) == len(table_rows(output))


def test_full_runs_give_every_trial_all_the_epochs(small, tmp_path):
    assert run("tune", *small, "--trials", 3, "--full-runs", "--out", "out") == 0
    assert [row["epochs"] for row in rows(tmp_path / "out/results.csv")] == ["4"] * 3


def test_auto_shampoo_trains_as_it_comes_and_is_tuned_around_that(small, tmp_path, capsys):
    assert run("train", *small, "--optimizer", "auto-shampoo", "--out", "trained") == 0
    [file] = (tmp_path / "trained").rglob("model.keras")
    assert len(keras.saving.load_model(file, compile=False).weights) > 0
    [row] = rows(tmp_path / "trained/results.csv")
    assert (row["schedule"], row["learning_rate"], row["weight_decay"]) == (
        "constant",
        "0.001",
        "1.0",
    )
    assert run("tune", *small, "--optimizer", "auto-shampoo", "--trials", 4, "--out", "out") == 0
    results = rows(tmp_path / "out/results.csv")
    tried = {(float(row["learning_rate"]), float(row["weight_decay"])) for row in results}
    assert tried == {(1e-3, 1), (3.5e-4, 1), (2.8e-3, 1), (1e-3, 4)}
    best = pasted(capsys.readouterr().out)
    assert isinstance(best, keras_lrr.AutoShampoo)
    assert (round(float(best.learning_rate), 7), best.weight_decay) in tried


def test_a_stopped_search_ends_as_an_unbroken_one(small, tmp_path, monkeypatch, capsys):
    command = ["tune", *small, "--optimizer", "adagradw"]
    assert run(*command, "--trials", 7, "--out", "whole") == 0
    expected = capsys.readouterr().out.splitlines()[-1]

    on_epoch_end, calls = loop._Recorder.on_epoch_end, iter(range(1000))

    def interrupt(self, epoch, logs):
        on_epoch_end(self, epoch, logs)
        if next(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop._Recorder, "on_epoch_end", interrupt)
    assert run(*command, "--trials", 6, "--out", "broken") == 130
    assert run(*command, "--trials", 6, "--out", "broken") == 0
    assert "resuming after epoch 2" in capsys.readouterr().out
    before = contents(tmp_path / "broken/runs")
    assert run(*command, "--trials", 7, "--out", "broken") == 0
    assert capsys.readouterr().out.splitlines()[-1] == expected
    assert before.items() < contents(tmp_path / "broken/runs").items()
    whole, broken = (rows(tmp_path / name / "results.csv") for name in ("whole", "broken"))
    assert [row | {"seconds": 0} for row in whole] == [row | {"seconds": 0} for row in broken]


def test_the_test_set_has_no_say(small, tmp_path, capsys):
    arrays = dict(np.load("images.npz"))
    np.savez("other.npz", **arrays | {"y_test": arrays["y_test"][::-1]})
    tables = []
    for source in ("images.npz", "other.npz"):
        assert run("tune", *small, "--data", source, "--optimizer", "sgd", "--trials", 2) == 0
        tables.append([row["Validation %"] for row in table_rows(capsys.readouterr().out)])
    assert tables[0] == tables[1]
    assert run("tune", *small, "--validation", 0) == 2
    assert "--validation cannot be 0" in capsys.readouterr().err


@pytest.mark.parametrize("name", registry.METHODS)
def test_the_line_to_paste_makes_the_runs_optimizer(name):
    recipe = guide.complete(registry.default_recipe(name), 100, 1000, accelerated=False)
    optimizer = pasted(f"optimizer = {optimizers.as_python(recipe, 100)}")
    expected = optimizers.build_optimizer(recipe, 100)
    assert type(optimizer) is type(expected)
    assert optimizer.get_config() | {"name": ""} == expected.get_config() | {"name": ""}


@pytest.mark.parametrize(("steps", "product"), [(30, 1e-3), (40_000, 1e-3), (400_000, 1e-4)])
def test_the_guides_decay_follows_the_rate_and_the_runs_length(steps, product):
    for name, rate in (("shampoow", "learning_rate"), ("wuc-adam", "max_learning_rate")):
        recipe = registry.default_recipe(name, epochs=10, **{rate: 0.02})
        decay = guide.complete(recipe, steps // 10, 1000, accelerated=True).weight_decay
        assert decay == pytest.approx(product / 0.02)


@pytest.mark.parametrize(("weights", "rate"), [(10, 1e-2), (2_236_000, 3.2e-3), (10**9, 1e-3)])
def test_the_guides_rate_falls_with_the_models_size(weights, rate):
    for name in ("adamw", "wuc-adam"):
        assert guide.complete(registry.default_recipe(name), 9, weights, False).peak_rate == rate


def test_a_named_model_is_sized_for_its_data():
    assert network.find("resnet18", data.load("digits")).size[0] == 11_172_810


@pytest.mark.parametrize(
    ("arguments", "decay", "options"),
    [
        (["--learning-rate", 0.01], 0.1, {"block_size": 128}),
        (["--weight-decay", 0.3, "--option", "block_size=4"], 0.3, {"block_size": 4}),
        (["--option", "decoupled=false"], 0, {"block_size": 128, "decoupled": False}),
        (["--optimizer", "sgd"], 0, {}),
    ],
)
def test_the_guide_fills_in_only_what_was_not_given(small, tmp_path, arguments, decay, options):
    assert run("train", *small, *arguments, "--out", "out") == 0
    recipe = stored(tmp_path / "out")["recipe"]
    assert (recipe["weight_decay"], recipe["options"]) == (decay, options)


@pytest.mark.parametrize(
    ("command", "more"),
    [(["compare", "--optimizers", "shampoow"], ["--seeds", 2]), (["train"], ["--seed", 1])],
)
def test_a_folder_keeps_the_defaults_that_it_began_with(small, tmp_path, command, more):
    """Release 0.1.0 chose another rate, decay and block size, and wrote fewer keys."""
    command = [*command, *small, "--out", "out"]
    assert run(*command) == 0
    file = tmp_path / "out/runs/shampoow-seed0/run.json"
    record = json.loads(file.read_text())
    assert record.pop("guided") == ["learning_rate", "weight_decay", "block_size"]
    for key in ("model_fingerprint", "label", "epochs_done", "monitor", "preprocessing"):
        del record[key]
    old = {"learning_rate": 0.01, "weight_decay": 0.004, "options": {}}
    file.write_text(json.dumps(record | {"format": 1, "recipe": record["recipe"] | old}))
    assert run(*command, *more) == 0
    added = json.loads((tmp_path / "out/runs/shampoow-seed1/run.json").read_text())
    assert (old | {"options": {"epsilon": 1e-4}}).items() <= added["recipe"].items()


def test_a_setting_that_was_given_is_not_taken_for_a_default(small, capsys):
    assert run("train", *small, "--weight-decay", 0.3, "--out", "out") == 0
    assert run("train", *small, "--seed", 1, "--out", "out") == 2
    assert "weight_decay 0.3, not" in capsys.readouterr().err
