"""`schedule` draws what the schedules' formulas give."""

import numpy as np
import pytest
from command_support import run
from matplotlib.figure import Figure
from PIL import Image


def test_it_draws_each_schedule(tmp_path, monkeypatch):
    drawn, savefig = [], Figure.savefig

    def spy(figure, *arguments, **keywords):
        drawn.extend(line.get_xydata().T for line in figure.axes[0].lines)
        savefig(figure, *arguments, **keywords)

    monkeypatch.setattr(Figure, "savefig", spy)
    monkeypatch.chdir(tmp_path)
    texts = [
        "StepDecay(0.1, step_size=20, factor=0.5)",
        " keras_lrr.CosineAnnealing(1e-1, 100, final_fraction=0)",
        "WarmupCosine(0, 0.1, warmup_steps=10, half_period_steps=8)",
    ]
    assert run("schedule", *texts) == 0
    s = np.arange(100)
    waves = np.where(s < 10, (s + 1) / 100, 0.05 + 0.05 * np.cos(np.pi * (s - 9) / 8))
    expected = [0.1 * 0.5 ** (s // 20), 0.05 + 0.05 * np.cos(np.pi * s / 100), waves]
    np.testing.assert_allclose(drawn, [(s, rates) for rates in expected], atol=1e-6)
    [file] = (tmp_path / "runs").iterdir()
    with Image.open(file) as image:
        assert np.asarray(image).std() > 10


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cosine"], "as in Python"),
        (["CosineAnnealing(rate, 10)"], "plain numbers"),
        (["Cosine(0.1, 10)"], "Choose from: StepDecay"),
        (["CosineAnnealing(0.1)"], "total_steps"),
        (["StepDecay(-1, 10)"], "initial_learning_rate"),
        (["StepDecay(1, 10)", "--out", "notes.txt"], ".png"),
        (["StepDecay(1, 1e10)"], "2**31"),
    ],
)
def test_bad_input_gives_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert run("schedule", *arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())
