import runpy
from pathlib import Path

import keras
import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "keras_cv_backbone.py"
KERAS_VERSION = tuple(map(int, keras.version().split(".")[:2]))


@pytest.mark.core
@pytest.mark.backend("tensorflow")
@pytest.mark.skipif(KERAS_VERSION >= (3, 16), reason="KerasCV imports only with keras < 3.16")
def test_each_optimizer_trains_a_keras_cv_backbone():
    accuracies = runpy.run_path(str(EXAMPLE))["main"]()
    assert list(accuracies) == ["AdaGradW", "ShampooW", "WuCAdam"]
    assert min(accuracies.values()) > 0.9
