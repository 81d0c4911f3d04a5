"""The time-to-accuracy study: its peers, its search and its arithmetic. No test reads a clock."""

import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from benchmarks.accuracy import contenders, outcome, report, soap, study, tabular, text
from keras_lrr.experiments.config import registry
from keras_lrr.experiments.storage.records import Record

ROOT = Path(__file__).parents[1]
on_torch = pytest.mark.backend("torch")
PAGE = "time-to-accuracy.md"
# The study forks, so it needs a process in which the backend has not run.
SMALL_STUDY = """
import sys, keras, numpy as np
from benchmarks.accuracy import __main__, race, workloads

x = np.random.default_rng(0).standard_normal((64, 4), "float32")
pair = x, (x[:, 0] > 0).astype("int32")
workloads.WORKLOADS["tiny"] = workloads.Workload(
    "Tiny",
    lambda: keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]),
    lambda _: workloads.Splits(pair, pair, pair),
    batch_size=16, steps=16, metric="loss",
)
race.EPOCHS = 4
__main__.main()
race.run = None
__main__.main()
"""


@pytest.fixture
def docs(tmp_path):
    shutil.copy(ROOT / "docs" / PAGE, tmp_path)
    return tmp_path


@on_torch
def test_the_published_tables_come_from_the_records(docs):
    report.write(study.RECORDS, docs)
    assert (docs / PAGE).read_text("utf-8") == (ROOT / "docs" / PAGE).read_text("utf-8")


@on_torch
@pytest.mark.skipif(sys.platform != "linux", reason="the study needs Linux")
def test_a_small_study_runs_and_is_not_run_twice(docs):
    arguments = ["--workloads", "tiny", "--seeds", "1", "--docs", docs, "--records", docs / "all"]
    command = [sys.executable, "-c", SMALL_STUDY, *arguments, "--stages", "time"]
    subprocess.run(command, cwd=ROOT, check=True)
    assert (docs / PAGE).read_text("utf-8").count("\n| Tiny ") == 2
    [setup] = (docs / "all").iterdir()
    trials = [run.recipe for run in study.stored(setup / "tune" / "tiny")]
    assert [trial.epochs for trial in trials] == [4] * 12
    assert len({trial.peak_rate for trial in trials}) > 5
    each = outcome.Outcome("tiny", study.stored(setup / "time" / "tiny"))
    assert {run.label for run in each.runs} == set(contenders.ALL)
    for run in each.runs:
        assert len(run.history) == 4 or run.label in contenders.PEERS
        assert run.history[-1]["validation"] == run.history[-1]["test"] > 0
    assert each.finals("AutoShampoo()", "test") < each.finals("AdamW()", "test")


@on_torch
def test_the_time_to_a_goal_lies_between_two_checkpoints():
    curve = [(10, 50), (40, 70), (80, 65)]
    assert [outcome.reach(curve, goal) for goal in (60, 50, 71)] == [20, 10, None]


@on_torch
def test_shares_use_the_seeds_that_both_ran_and_mark_a_miss():
    def run(label, seed, *points):
        history = [{"seconds": at, "validation": x, "test": x + 1} for at, x in points]
        recipe, fixed = registry.default_recipe("sgd", seed=seed), {"study": "", "backend": ""}
        return Record(
            cell=label,
            label=label,
            recipe=recipe,
            dataset={},
            maximise=False,
            history=history,
            **fixed,
        )

    runs = [run("AutoShampoo()", 1, (1, 5), (3, 3)), run("AutoShampoo()", 2, (1, 7), (3, 5))]
    runs += [run("AdamW()", seed, (10, 5)) for seed in (1, 2)]
    runs += [run("SOAP()", 1, (4, 4)), run("Muon()", 1, (16, 2))]
    each = outcome.Outcome("transformer", runs)
    shares = [each.share(label) for label in ("AdamW()", "SOAP()", "Muon()")]
    assert list(map(str, shares)) == ["0.20", "0.50", "> 0.25"]
    assert each.share("AdamW()", "test") == shares[0]
    assert each.hardest_peer() == "Muon()"
    assert str(outcome.mean_share(shares[1:])) == "> 0.35"


@on_torch
def test_the_tuned_schedule_warms_up_for_two_percent_and_falls_to_zero():
    schedule = contenders.LinearDecay(0.5, 1000)
    rates = [float(schedule(step)) for step in (0, 19, 20, 510, 1000)]
    assert rates == pytest.approx([0.025, 0.5, 0.5, 0.25, 0])


@on_torch
def test_soap_in_keras_is_soap_in_torch():
    import pytorch_optimizer
    import torch

    ours, theirs = keras.Variable("ones", (4, 3)), torch.ones((4, 3), requires_grad=True)
    wrapped, plain = soap.SOAP(), pytorch_optimizer.SOAP([theirs])
    for g in np.random.default_rng(0).standard_normal((5, 4, 3), "float32"):
        wrapped.apply([torch.tensor(g)], [ours])
        theirs.grad = torch.tensor(g)
        plain.step()
    assert torch.equal(ours.value, theirs) and (theirs != 1).all()


@on_torch
def test_the_diamonds_are_scaled_by_the_training_rows_without_impossible_stones(tmp_path):
    rng, lines = np.random.default_rng(0), ["carat,cut,color,clarity,depth,table,price,x,y,z"]
    for i, (a, b, c, d, e, f) in enumerate(rng.uniform(1, 9, (10_102, 6))):
        lines += [f"{a},c{i % 2},d{i % 3},e{i % 5},{b},{c},{a * 99},{d},{e},{f * (i > 1)}"]
    (tmp_path / "diamonds.csv").write_text("\n".join(lines))
    (x, y), validation, test = tabular.splits(tmp_path)
    assert (x.shape, len(validation[0]), len(test[0])) == ((100, 16), 5000, 5000)
    np.testing.assert_allclose(np.hstack([x, y]).std(0), 1, atol=1e-5)
    assert np.corrcoef(x[:, 0], y[:, 0])[0, 1] > 0.9


@on_torch
def test_the_texts_targets_are_the_next_words():
    train, validation, test = text.splits()
    for x, y in (train, validation, test):
        np.testing.assert_array_equal(x[:, 1:], y[:, :-1])
        assert x.max() < text.VOCABULARY and (x > 0).mean() > 0.85
    assert len(train[0]) == pytest.approx(18 * len(test[0]), rel=0.03)
