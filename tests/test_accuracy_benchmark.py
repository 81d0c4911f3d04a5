"""The time-to-accuracy study: its peers, its search and its arithmetic. No test reads a clock."""

import math
import shutil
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

from benchmarks.accuracy import __main__ as command  # noqa: E402
from benchmarks.accuracy import outcome, peers, records, report, search, study, text, workloads  # noqa: E402

PAGES = ("time-to-accuracy.md", "tuning.md")


@pytest.fixture
def docs(tmp_path):
    for name in PAGES:
        shutil.copy(ROOT / "docs" / name, tmp_path)
    return tmp_path


@on_torch
def test_the_published_tables_come_from_the_records(docs):
    report.write(records.FILE, docs)
    for name in PAGES:
        assert (docs / name).read_text("utf-8") == (ROOT / "docs" / name).read_text("utf-8")


@on_torch
def test_a_small_study_runs_and_is_not_run_twice(docs, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((64, 4), "float32")
    pair = x, (x[:, 0] > 0).astype("int32")
    tiny = workloads.Workload(
        "Tiny",
        lambda: keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]),
        lambda _: workloads._shuffled(pair, pair, pair),
        batch_size=16,
        steps=16,
        metric="loss",
    )
    monkeypatch.setitem(workloads.WORKLOADS, "tiny", tiny)
    monkeypatch.setattr(study, "TRIALS", 2)
    monkeypatch.setattr(study, "TARGET_TRIALS", 2)
    file = docs / "records.jsonl"
    arguments = ["--workloads", "tiny", "--records", str(file), "--docs", str(docs)]
    monkeypatch.setattr(sys, "argv", ["", *arguments])
    command.main()
    page, runs = (docs / PAGES[0]).read_text("utf-8"), records.find(file)
    # Seven times, and eight searches.
    assert page.count("\n| Tiny ") == 7 + 8
    assert not any("test" in run for run in runs if run["stage"] == "tune")
    command.main()
    assert records.find(file) == runs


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
def test_the_time_to_a_goal_lies_between_two_runs():
    ladder = [outcome.Rung(100, 10, 50, []), outcome.Rung(400, 40, 70, [])]
    assert outcome.reach(ladder, 60)[:3] == ("=", 20, 200)
    assert outcome.reach(ladder, 50)[:2] == ("≤", 10)
    assert outcome.reach(ladder, 71)[:2] == (">", 40)


@pytest.mark.backend("jax")
def test_schedule_free_follows_its_paper():
    rng = np.random.default_rng(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, use_bias=False)])
    optimizer = peers.ScheduleFreeAdamW(0.1, weight_decay=0.5)
    x = y = z = model.get_weights()[0].astype("float64")
    v = 0
    for t in range(1, 8):
        g = rng.standard_normal((3, 2), "float32")
        optimizer.apply([keras.ops.array(g)], model.weights)
        v = 0.999 * v + 0.001 * g * g
        z = z - 0.1 * (g / np.sqrt(v / (1 - 0.999**t)) + 0.5 * y)
        x = x + (z - x) / t
        y = 0.1 * z + 0.9 * x
    optimizer.swap_in_average(model, [])
    np.testing.assert_allclose(model.get_weights()[0], x, atol=1e-4)


@on_torch
def test_muon_treats_a_convolution_as_its_matrix():
    g = np.random.default_rng(0).standard_normal((18, 4), "float32")
    results = []
    for kind, shape in ((keras.optimizers.Muon, (18, 4)), (peers.Muon, (3, 3, 2, 4))):
        kernel = keras.Variable("ones", shape, name="kernel")
        kind(0.1).apply([keras.ops.array(g.reshape(shape))], [kernel])
        results.append(kernel.numpy().ravel())
    np.testing.assert_allclose(*results, atol=1e-6)


@on_torch
def test_the_texts_targets_are_the_next_words():
    train, validation, test = text.splits()
    for x, y in (train, validation, test):
        np.testing.assert_array_equal(x[:, 1:], y[:, :-1])
        assert x.max() < text.VOCABULARY and (x > 0).mean() > 0.85
    assert len(train[0]) == pytest.approx(18 * len(test[0]), rel=0.03)
