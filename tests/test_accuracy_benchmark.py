"""The time-to-accuracy study: its peers, its search and its arithmetic. No test reads a clock."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
on_torch = pytest.mark.backend("torch")
if not hasattr(keras.optimizers, "ScheduleFreeAdamW"):
    pytest.skip("the peers need a newer Keras", allow_module_level=True)

from benchmarks.accuracy import (  # noqa: E402
    contenders,
    outcome,
    records,
    report,
    search,
    soap,
    tabular,
    text,
)

PAGE = "time-to-accuracy.md"
# The study forks, so it needs a process in which the backend has not run.
SMALL_STUDY = """
import sys, keras, numpy as np
from benchmarks.accuracy import __main__, tuning, workloads

x = np.random.default_rng(0).standard_normal((64, 4), "float32")
pair = x, (x[:, 0] > 0).astype("int32")
workloads.WORKLOADS["tiny"] = workloads.Workload(
    "Tiny",
    lambda: keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]),
    lambda _: workloads.Splits(pair, pair, pair),
    batch_size=16, steps=16, metric="loss", start=(0.01, 1),
)
tuning.TRIALS = 2
__main__.main()
first = open(sys.argv[-1]).read()
__main__.main()
assert first == open(sys.argv[-1]).read()
"""


@pytest.fixture
def docs(tmp_path):
    shutil.copy(ROOT / "docs" / PAGE, tmp_path)
    return tmp_path


@on_torch
def test_the_published_tables_come_from_the_records(docs):
    report.write(records.FILE, docs)
    assert (docs / PAGE).read_text("utf-8") == (ROOT / "docs" / PAGE).read_text("utf-8")


@on_torch
@pytest.mark.skipif(sys.platform != "linux", reason="the study needs Linux")
def test_a_small_study_runs_and_is_not_run_twice(docs):
    file = docs / "records.jsonl"
    arguments = ["--workloads", "tiny", "--seeds", "1", "--docs", docs, "--records", file]
    subprocess.run([sys.executable, "-c", SMALL_STUDY, *arguments], cwd=ROOT, check=True)
    assert (docs / PAGE).read_text("utf-8").count("\n| Tiny ") == 4
    assert not any("test" in run or "curve" in run for run in records.find(file, stage="tune"))
    curves = {run["contender"]: run["curve"] for run in records.find(file, stage="time")}
    assert curves.keys() == contenders.CONTENDERS.keys()
    for name, curve in curves.items():
        steps, seconds, validation, test = zip(*curve, strict=True)
        assert list(steps) == sorted(set(steps)) and list(seconds) == sorted(seconds)
        assert steps[-1] == 16 or (
            name in contenders.PEERS and seconds[-1] >= curves["adamw"][-1][1]
        )
        assert validation[-1] == test[-1] > 0
    assert curves["auto-shampoo"][-1][2] < curves["adamw"][-1][2]


@settings(derandomize=True)
@given(st.integers(-3, 3), st.integers(-2, 2), st.integers(1, 12))
@on_torch
def test_the_search_keeps_its_budget_and_finds_a_bowls_bottom(a, b, budget):
    def score(point):
        tried.append(-((math.log(point["x"], 2) - a) ** 2) - (math.log(point["y"], 2) - b) ** 2)
        return tried[-1]

    tried = []
    best = search.maximise(score, {"x": 1.0, "y": 1.0}, {"x": 2.0, "y": 2.0}, budget)
    assert len(tried) == budget
    assert max(tried) == score(best)
    assert budget < 10 or best == {"x": 2.0**a, "y": 2.0**b}


@on_torch
def test_the_time_to_a_goal_lies_between_two_checkpoints():
    curve = [(10, 50), (40, 70), (80, 65)]
    assert [outcome.reach(curve, goal) for goal in (60, 50, 71)] == [20, 10, None]


@on_torch
def test_shares_use_the_seeds_that_both_ran_and_mark_a_miss():
    def run(name, seed, *points):
        curve = [[i + 1, at, loss, loss + 1] for i, (at, loss) in enumerate(points)]
        return {"contender": name, "seed": seed, "curve": curve}

    runs = [run("auto-shampoo", 1, (1, 5), (4, 3)), run("auto-shampoo", 2, (1, 7), (4, 5))]
    runs += [run("adamw", seed, (10, 5)) for seed in (1, 2)]
    runs += [run("soap", 1, (4, 4)), run("muon", 1, (16, 2))]
    each = outcome.Outcome("transformer", runs)
    assert [str(each.share(name)) for name in ("adamw", "soap", "muon")] == [
        "0.20",
        "0.50",
        "> 0.25",
    ]
    assert each.share("adamw", "test") == each.share("adamw")
    assert each.hardest_peer() == "muon"
    assert str(outcome.mean_share([each.share("soap"), each.share("muon")])) == "> 0.35"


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
