"""Every snippet of the README and the manual runs, and every link leads somewhere."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import keras_lrr
from keras_lrr import cli, experiments, models
from keras_lrr.experiments.reporting import plots

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
TEXTS = {name: path.read_text("utf-8") for name, path in PAGES.items()}


def snippets(page, language):
    return "".join(re.findall(rf"^ *```{language}\n(.*?)^ *```", TEXTS[page], re.S | re.M))


def with_python():
    """Each page on one backend: the default for the README and for TensorFlow's own code."""
    for page in filter(lambda page: snippets(page, "python"), PAGES):
        default = page == "README.md" or "tensorflow" in snippets(page, "python")
        yield pytest.param(page, marks=pytest.mark.backend("tensorflow" if default else "torch"))


@pytest.mark.parametrize("page", list(with_python()))
def test_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(snippets(page, "python"), scope)
    if "history" in scope:
        assert scope["history"].history["val_accuracy"][-1] > 0.85
    if "table" in scope:
        assert scope["table"] and not any(row["diverged"] for row in scope["table"])
    assert any(isinstance(value, keras.Model | list | np.ndarray) for value in scope.values())


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    """Small stand-ins for the files and the networks that the commands name."""

    def small(name, shape, classes):
        layers = [keras.layers.Flatten(), keras.layers.Dense(classes)]
        return keras.Sequential([keras.Input(shape), *layers])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models, "build", small)
    for name in ("draw", "draw_time", "draw_trials"):
        monkeypatch.setattr(plots, name, lambda *_: None)
    x, y = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), "uint8"), np.arange(40) % 2
    for name in ("mnist", "cifar100"):
        np.savez(name, x_train=x, y_train=y, x_test=x, y_test=y)
    for i, image in enumerate(x):
        Path("photos", str(y[i])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{y[i]}/{i}.png")
    small("", (8, 8, 3), 2).save("net.keras")


@pytest.mark.backend("torch")
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "sh")])
def test_commands(page, users_files, tmp_path):
    lines = snippets(page, "sh").replace("\\\n", "").splitlines()
    for program, *words in filter(None, (shlex.split(line, comments=True) for line in lines)):
        if program == "keras-lrr":
            # One process cannot stand for several machines; test_command_scale.py runs two.
            extra = ["--dry-run"] if "--coordinator" in words else ["--epochs", "1"]
            assert cli.main(words + extra * (words[0] not in ("schedule", "report"))) == 0, words
        elif program == "make":
            subprocess.run(["make", "--dry-run", "VENV=absent", *words], cwd=ROOT, check=True)
        elif program == "pip":
            project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
            extras = re.fullmatch(r"\.\[(.*)\]", words[-1])[1].split(",")
            assert set(extras) <= project["optional-dependencies"].keys()
        elif program == "python" and words[0] != "-m":
            # It needs an older Keras, on which test_keras_cv.py runs it.
            assert words == ["examples/keras_cv_backbone.py"]
        elif program == "python":
            # With no stages, it reads its arguments and its records and makes no run.
            shutil.copytree(ROOT / "docs", tmp_path / "docs", dirs_exist_ok=True)
            command = [sys.executable, *words, "--stages", "--docs", tmp_path / "docs"]
            subprocess.run(command, cwd=ROOT, check=True)
        else:
            assert program == "export"


@pytest.mark.backend("torch")
@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", TEXTS[page]):
        name, _, anchor = target.partition("#")
        path = PAGES[page].parent / name if name else PAGES[page]
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.backend("torch")
def test_the_reference_has_every_public_name_with_its_arguments():
    text = " ".join(TEXTS["api.md"].split())
    public = [getattr(keras_lrr, name) for name in keras_lrr.__all__ if name != "Shampoo"]
    for thing in [*public, experiments.compare, keras_lrr.ShampooW.summary]:
        listed = re.search(rf"`(?:\w+\.)?{thing.__name__}\((.*?)\)`", text)[1]
        shown = inspect.signature(eval(f"lambda {listed}: None")).parameters
        real = inspect.signature(thing).parameters
        assert {name: p.default for name, p in shown.items()} == {
            name: p.default for name, p in real.items() if name not in ("self", "kwargs")
        }
