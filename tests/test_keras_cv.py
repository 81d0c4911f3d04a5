import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "keras_cv_backbone.py"


@pytest.mark.hub
def test_each_optimizer_trains_a_keras_cv_backbone():
    accuracies = runpy.run_path(str(EXAMPLE))["main"]()
    assert list(accuracies) == ["AdaGradW", "ShampooW", "WuCAdam"]
    assert min(accuracies.values()) > 0.9
