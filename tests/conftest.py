"""The suite runs once per Keras backend: set KERAS_BACKEND to choose it."""

import os

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

BACKEND = os.environ["KERAS_BACKEND"]


def pytest_collection_modifyitems(config, items):
    """Deselect tests marked for other backends, so that a skip always means something."""
    kept, dropped = [], []
    for item in items:
        wanted = all(BACKEND in mark.args for mark in item.iter_markers("backend"))
        (kept if wanted else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
