"""Every snippet of the README and the manual runs, and every link leads somewhere."""

import importlib.util
import inspect
import re
import shlex
import shutil
import subprocess
import tomllib
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import keras_lrr
from keras_lrr import cli, data, experiments, models
from keras_lrr.experiments.reporting import plots

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
TEXTS = {name: path.read_text("utf-8") for name, path in PAGES.items()}


def snippets(page, language):
    return "".join(re.findall(rf"^ *```{language}\n(.*?)^ *```", TEXTS[page], re.S | re.M))


def with_python():
    """Each page on one backend: the default for the README and for TensorFlow's own code."""
    for page in filter(lambda page: snippets(page, "python"), PAGES):
        code = snippets(page, "python")
        backend = "tensorflow" if page == "README.md" or "tensorflow" in code else "torch"
        marks = [pytest.mark.backend(backend), *[pytest.mark.hub] * ("keras_hub" in code)]
        yield pytest.param(page, marks=marks)


@pytest.mark.parametrize("page", list(with_python()))
def test_python(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    if page == "results-folder.md":
        request.getfixturevalue("users_files")
        assert cli.main(shlex.split(snippets(page, "sh"))[1:]) == 0
        shutil.copy("photos/1/1.png", "new.png")
    scope = {}
    exec(snippets(page, "python"), scope)
    assert scope.get("name", "1") == "1"
    if "history" in scope:
        assert scope["history"].history["val_accuracy"][-1] > 0.85
    if "table" in scope:
        assert scope["table"] and not any(row["diverged"] for row in scope["table"])
    if page == "recipes.md":
        assert b"keras_lrr" not in zipfile.ZipFile("serving.keras").read("config.json")
        exported = scope["tf"].saved_model.load("serving")
        np.testing.assert_allclose(
            exported.serve(scope["x"]), scope["model"](scope["x"]), atol=1e-5
        )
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
    x[y == 0] //= 4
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
            # The benchmarks have tests of their own.
            assert importlib.util.find_spec(words[1])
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
    listed = set(re.findall(r"^::: (.*)", TEXTS["api.md"], re.M))
    for module in (keras_lrr, experiments, data, models):
        for name in (name for name in module.__all__ if not name.isupper()):
            assert f"{module.__name__}.{name}" in listed
            # Users get these objects, and never make them.
            if name not in ("DataError", "Dataset", "Split"):
                thing = getattr(module, name)
                documented = re.findall(r"^    \**(\w+): ", inspect.getdoc(thing), re.M)
                assert set(inspect.signature(thing).parameters) <= set(documented), name
