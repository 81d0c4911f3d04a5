"""`keras_lrr.experiments.tune`, and the sampler behind every search."""

import keras
import numpy as np
import pytest
from command_support import rows
from test_python_compare import QUICK, X, Y, build

from keras_lrr import AdaGradW, CosineAnnealing
from keras_lrr.experiments import tune
from keras_lrr.experiments.sampler import Sampler

DATA = {"data": (X[:64], Y[:64]), "validation_data": (X[64:], Y[64:])}
on_torch = pytest.mark.backend("torch")


def own(steps):
    return AdaGradW(CosineAnnealing(0.02, steps), weight_decay=0.1)


@pytest.mark.parametrize(
    "choice",
    [
        "adamw",
        *(
            pytest.param(c, marks=on_torch)
            for c in ("wuc-adam", "auto-shampoo", "sgd", {"own": own})
        ),
    ],
)
def test_it_compiles_once_and_returns_what_gave_the_best_trial(choice, tmp_path):
    traces = []

    def loss(y, prediction):
        traces.append(1)
        return keras.losses.mean_squared_error(y, prediction)

    settings = QUICK | {"epochs": 4, "shuffle": False}
    optimizer = tune(
        build, **DATA, optimizers=choice, trials=6, loss=loss, out=tmp_path, **settings
    )
    assert keras.backend.backend() == "torch" or len(traces) <= 4
    results = rows(tmp_path / "results.csv")
    assert sum(row["epochs"] == "1" for row in results) == 6 and (tmp_path / "trials.png").exists()
    keras.utils.set_random_seed(0)
    (model := build()).compile(optimizer, "mse")
    history = model.fit(*DATA["data"], validation_data=DATA["validation_data"], **settings).history
    best = min(float(row["val_loss"]) for row in results if row["epochs"] == "4")
    assert history["val_loss"][-1] == pytest.approx(best, rel=1e-2, abs=1e-6)


@on_torch
def test_it_chooses_among_optimizers_over_seeds_and_resumes(tmp_path, capsys):
    choices = {"stuck": lambda _: keras.optimizers.SGD(1e-9), "good": "adagradw"}
    settings = {"optimizers": choices, "seeds": 2, "loss": "mse", "epochs": 1, "out": tmp_path}
    assert isinstance(tune(build, **DATA, trials=2, **settings), AdaGradW)
    capsys.readouterr()
    tune(build, **DATA, trials=3, **settings)
    assert capsys.readouterr().out.count("kept from before") == 8
    assert (
        len(
            {
                row["val_loss"]
                for row in rows(tmp_path / "results.csv")
                if row["optimizer"] == "good"
            }
        )
        == 6
    )


@on_torch
def test_a_dozen_trials_beat_chance_and_none_is_repeated():
    grid = np.array([(a, b) for a in np.linspace(0, 5.5, 41) for b in np.linspace(0, 3, 25)])
    rng, ours, chance = np.random.default_rng(0), [], []
    for seed in range(20):
        scores = -np.square(grid - grid[rng.integers(len(grid))]).sum(1)
        sampler, tried = Sampler(grid, [712, 562, 862, 716, 354]), []
        while len(tried) < (12 if seed else 200):
            tried.append(sampler.propose(scores[tried]))
        assert len(set(tried)) == len(tried)
        ours.append(-scores[tried[:12]].max())
        chance.append(-scores[rng.choice(len(grid), 12)].max())
    assert np.mean(ours) < np.mean(chance) / 2
