"""Defaults, configs and bad arguments."""

import json
import subprocess
import sys

import harness
import keras
import numpy as np
import pytest
from harness import BACKEND, SETTINGS, every_optimizer, kind, make

import keras_lrr

SHAMPOO = {
    "learning_rate": 1e-2,
    "weight_decay": 0.004,
    "epsilon": None,
    "statistics_interval": 10,
    "root_interval": 500,
    "block_size": 1152,
    "max_update_ratio": 2.0,
    "momentum": 0,
    "statistics_decay": 1,
    "squared": False,
}
ADAM = {
    "learning_rate": 1e-3,
    "weight_decay": None,
    "beta_1": 0.9,
    "beta_2": 0.999,
    "epsilon": 1e-8,
}
ON = {"reschedule": True, "decoupled": True}
DEFAULTS = {
    "AutoShampoo": {"learning_rate": 1e-3, "weight_decay": 1.0},
    "AdaGradW": {"learning_rate": 1e-3, "weight_decay": 0.004, "epsilon": 1e-10, **ON},
    "ShampooW": SHAMPOO | ON,
    "Shampoo": SHAMPOO | {"reschedule": False, "decoupled": False},
    "WuCAdam": ADAM | {"learning_rate": 1e-4, "max_learning_rate": 1e-2, "cycles": 3},
    "RAdam": ADAM,
    "AdaBelief": ADAM | {"epsilon": 1e-16},
}
BAD = [
    *((n, "epsilon", v) for n in SETTINGS if n != "AutoShampoo" for v in (0, -1e-8, 1e-50)),
    *((n, a, v) for n in SETTINGS for a in ("learning_rate", "weight_decay") for v in (-1, np.nan)),
    *(("ShampooW", a, v) for a in ("statistics_interval", "root_interval") for v in (0, 2.5, None)),
    ("ShampooW", "block_size", 0),
    ("ShampooW", "max_update_ratio", 0),
    ("ShampooW", "momentum", 1),
    ("ShampooW", "statistics_decay", 1.5),
    ("ShampooW", "squared", 2),
    ("AdaGradW", "learning_rate", "0.1"),
    ("AdaGradW", "learning_rate", np.inf),
    ("AdaGradW", "decoupled", "no"),
    ("AdaGradW", "clipnorm", -1),
    ("AdaGradW", "gradient_accumulation_steps", 2.5),
    ("RAdam", "beta_2", 1),
    ("WuCAdam", "max_learning_rate", 1e-5),
    ("WuCAdam", "warmup_steps", 31),
    ("WuCAdam", "total_steps", None),
    ("WuCAdam", "half_period_steps", 5),
    ("WuCAdam", "cycles", 0),
]


@pytest.mark.parametrize("name", DEFAULTS)
def test_defaults(name):
    optimizer = kind(name)(**({"total_steps": 100} if name == "WuCAdam" else {}))
    assert isinstance(optimizer, keras.optimizers.Optimizer)
    assert {k: optimizer.get_config()[k] for k in DEFAULTS[name]} == pytest.approx(DEFAULTS[name])


@pytest.mark.parametrize(("name", "argument", "value"), BAD)
def test_a_bad_argument_is_named(name, argument, value):
    with pytest.raises(ValueError, match=f"`{argument}`"):
        make(name, **{argument: value})


@every_optimizer
def test_config_round_trip_with_loosely_typed_numbers(name):
    loose = {"learning_rate": np.float32(0.5), "weight_decay": 1, "clipnorm": np.int64(2)}
    if name == "WuCAdam":
        loose |= {"max_learning_rate": 1, "total_steps": 1000.0, "warmup_steps": np.array(7)}
    elif name.startswith("Shampoo"):
        loose |= {"root_interval": 1000.0, "block_size": np.int32(8), "reschedule": np.True_}
    optimizer = make(name, use_ema=True, ema_overwrite_frequency=4.0, **loose)
    copy = keras.optimizers.deserialize(
        json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    )
    assert type(copy) is type(optimizer)
    assert copy.get_config() == optimizer.get_config()
    assert {key: copy.get_config()[key] for key in loose} == loose


def test_a_schedule_survives_the_config():
    optimizer = keras_lrr.ShampooW(keras_lrr.CosineAnnealing(1, 100, warmup_steps=4))
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    assert float(copy.learning_rate) == 0.25


@harness.on_torch
def test_importing_loads_only_keras():
    code = (
        "import sys, keras; before = set(sys.modules); import keras_lrr;"
        "new = {m.split('.')[0] for m in set(sys.modules) - before};"
        "print(*sorted(new - sys.stdlib_module_names))"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert set(loaded.stdout.split()) - {BACKEND} == {"keras_lrr"}
