"""The papers' recipes, the report, and folders that an earlier release wrote."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from command_support import HERE, contents, rows, run, skip_plots, table_rows
from PIL import Image

from keras_lrr import data
from keras_lrr.experiments.config import optimizers, papers
from keras_lrr.experiments.reporting import plots
from keras_lrr.experiments.storage import records

pytestmark = pytest.mark.backend("jax")


def cell(experiment, name):
    [found] = [cell for cell in papers.experiments()[experiment].cells if cell.name == name]
    return found


@pytest.mark.parametrize(
    ("name", "count", "epochs", "batch"),
    [
        ("lrr-table1", 4 * 2 * 4, 200, 128),
        ("lrr-table2", 4 * 5 * 2 * 4, 200, 128),
        ("lrr-table3", 8 * 5 * 2 * 4, 200, 128),
        ("lrr-table4", 8 * 2, 100, 256),
        ("lrr-table5", 2 * 2, 300, 1024),
        ("wuc-table3", 7 * 3 * 15, 100, 128),
        ("wuc-figure1", 3, 100, 128),
    ],
)
def test_a_dry_run_lists_the_papers_runs(name, count, epochs, batch, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(data, "load", None)
    assert run("reproduce", name, "--dry-run") == 0
    listed = table_rows(capsys.readouterr().out)
    assert len({row["Run"] for row in listed}) == len(listed) == count
    assert {(int(row["Epochs"]), int(row["Batch"])) for row in listed} == {(epochs, batch)}
    assert not list(tmp_path.iterdir())


def test_filters_and_overrides(capsys):
    filters = ["--models", "vgg11", "--optimizers", "sgdm,radam", "--datasets", "cifar10"]
    overrides = ["--epochs", 5, "--seeds", 2, "--data", "mine.npz"]
    assert run("reproduce", "lrr-table3", *filters, *overrides, "--dry-run") == 0
    listed = [
        (row["Run"], row["Epochs"], row["Data"]) for row in table_rows(capsys.readouterr().out)
    ]
    assert listed == [
        (f"cifar10-vgg11-{optimizer}-step-seed{seed}", "5", "mine.npz")
        for seed in (0, 1)
        for optimizer in ("sgdm", "radam")
    ]


def test_every_recipe_builds_and_tables_agree_on_the_cells_they_share():
    seen = {}
    for experiment in papers.experiments().values():
        for entry in experiment.cells:
            first = seen.setdefault((experiment.study, entry.name), entry)
            assert first.recipe == entry.recipe
            assert first.accuracy == entry.accuracy or not entry.accuracy
            assert not optimizers.build_optimizer(entry.recipe, 100).built


def test_what_a_paper_states_is_apart_from_our_choices():
    lrr = cell("lrr-table2", "cifar100-resnet18-shampoow-cosine")
    assert lrr.accuracy == (79.95, 0.15)
    assert {"epochs", "batch_size", "schedule", "options"} <= lrr.stated
    assert not {"learning_rate", "weight_decay", "augmentation"} & lrr.stated
    wuc = cell("wuc-table3", "mnist-mlp-wuc-adam")
    assert (wuc.accuracy, wuc.loss) == ((98.87,), 0.081)
    assert {"learning_rate", "max_learning_rate"} <= wuc.stated
    assert not {"model", "validation"} & wuc.stated
    imagenet = cell("lrr-table4", "imagenet2012-resnet50-imagenet-adamw-step30")
    cifar = cell("lrr-table3", "cifar100-resnet50-adamw-step")
    assert imagenet.recipe.weight_decay == pytest.approx(cifar.recipe.weight_decay / 5)
    assert "epochs" not in imagenet.stated


@pytest.mark.parametrize(("epochs", "drop"), [(200, 60), (20, 6)])
def test_the_step_schedule_keeps_its_shape_in_a_shorter_run(epochs, drop):
    recipe = cell("lrr-table1", "cifar100-resnet18-adagradw-step").recipe.override(epochs=epochs)
    schedule = optimizers.build_schedule(recipe, 390)
    steps = [0, drop * 390 - 1, drop * 390, 3 * drop * 390 - 1, epochs * 390 - 1]
    rates = [float(schedule(step)) / recipe.learning_rate for step in steps]
    assert rates == pytest.approx([1, 1, 0.1, 0.01, 0.001], rel=1e-4)


@pytest.fixture
def old(tmp_path):
    """A folder of format 1: `reproduce wuc-table3` for two epochs of digits. Never rewrite it."""
    return shutil.copytree(HERE / "format1", tmp_path / "old")


def test_a_format_1_folder_gives_its_report(old):
    assert run("report", old) == 0
    results = rows(old / "results.csv")
    assert [row["status"] for row in results] == ["finished", "finished", "diverged", "unfinished"]
    table = [row for row in table_rows((old / "report.md").read_text()) if "Paper loss" in row]
    assert len(table) == 21
    by_optimizer = {row["Optimizer"]: row for row in table if row["Data"] == "mnist"}
    adam = by_optimizer["Adam"]
    files = sorted(old.glob("runs/mnist-mlp-adam-*/run.json"))
    figures = [json.loads(file.read_text())["test_accuracy"] for file in files]
    assert adam["Test accuracy %"] == f"{np.mean(figures):.2f} ± {np.std(figures, ddof=1):.2f}"
    assert (adam["Paper %"], adam["Runs"]) == ("98.18", "2 of 15")
    assert "shortened: 2 epochs, not 100" in adam["Notes"]
    assert "other data: digits" in adam["Notes"]
    assert "1 diverged" in by_optimizer["Lion"]["Notes"]
    assert "1 unfinished" in by_optimizer["SGD"]["Notes"]
    for name in ("Lion", "SGD", "Nadam"):
        assert by_optimizer[name]["Test accuracy %"] == ""
    with Image.open(old / "curves-wuc-table3-mnist-mlp.png") as image:
        assert np.asarray(image).std() > 10


def test_a_format_1_folder_takes_further_runs(old, monkeypatch, capsys):
    skip_plots(monkeypatch)
    before = contents(old / "runs/mnist-mlp-adam-seed0")
    arguments = ["--datasets", "mnist", "--data", "digits", "--epochs", 2, "--seeds", 1]
    assert run("reproduce", "wuc-table3", *arguments, "--optimizers", "sgd,adam", "--out", old) == 0
    assert "adam-seed0: kept from before" in capsys.readouterr().out
    assert contents(old / "runs/mnist-mlp-adam-seed0") == before
    assert records.read(old / "runs/mnist-mlp-sgd-seed0").status == "finished"


def test_a_full_run_on_the_papers_data_has_no_note(old, monkeypatch):
    skip_plots(monkeypatch)
    record = records.read(old / "runs/mnist-mlp-adam-seed0")
    sizes = {"input_shape": [28, 28, 1], "train": 55000, "validation": 5000, "test": 10000}
    recipe = record.recipe.override(data="mnist", epochs=100, validation=5000)
    full = old / "full"
    replace(record, recipe=recipe, dataset=record.dataset | sizes).write(
        full / "runs" / record.name
    )
    assert run("report", full) == 0
    assert "Notes" not in (full / "report.md").read_text()


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ('"format": 1', '"format": 3', "it has format 3"),
        ('"recipe"', '"recip', "Cannot read the run"),
        ('"epochs": 2', '"epochs": 1', "was run with epochs"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(old, capsys, before, after, message):
    file = old / "runs/mnist-mlp-adam-seed1/run.json"
    file.write_text(file.read_text().replace(before, after))
    assert run("report", old) == 2
    assert message in capsys.readouterr().err
    assert not (old / "results.csv").exists()


def test_gpu_use_is_drawn_against_time(old, monkeypatch):
    record = records.read(old / "runs/mnist-mlp-adam-seed0")
    for epoch, percent in zip(record.history, (40.0, 90.0), strict=True):
        epoch.update(seconds=2.0, gpu_percent=percent)
    figures, figure = [], plots.new_figure
    monkeypatch.setattr(plots, "new_figure", lambda **k: figures.append(figure(**k)) or figures[0])
    plots.draw(old / "curves.png", "$not maths$", {"Adam": [record]})
    panels = {axes.get_title(): axes for axes in figures[0].axes}
    assert panels["GPU use, %"].lines[0].get_xydata().tolist() == [[2, 40], [4, 90]]
    assert panels["Time"].patches[0].get_width() == 4
    assert panels["Learning rate"].lines[0].get_ydata() == pytest.approx(1e-4)
