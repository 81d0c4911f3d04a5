"""The suite runs once per Keras backend: set KERAS_BACKEND to choose it."""

import os

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# No test depends on speed, and compiling takes most of the time.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)

BACKEND = os.environ["KERAS_BACKEND"]

# Eight logical CPU devices stand in for several GPUs. Both must be set before first use.
if BACKEND == "tensorflow":
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 8
    )
elif BACKEND == "jax":
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
    # A GPU would multiply in TF32 inside the tests' models, which then differ from their oracles.
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")


def pytest_collection_modifyitems(config, items):
    """Deselect tests marked for other backends, so that a skip always means something."""
    kept, dropped = [], []
    for item in items:
        wanted = all(BACKEND in mark.args for mark in item.iter_markers("backend"))
        (kept if wanted else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
