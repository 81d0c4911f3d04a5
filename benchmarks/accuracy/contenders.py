"""The optimizers, each made from a point of its search and the length of the run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

import keras_lrr
from benchmarks.accuracy import peers
from benchmarks.accuracy.search import Point
from keras_lrr.experiments import guide, methods

_BETA_2 = 0.99


class Setting(NamedTuple):
    #: `rate`, and `shrinkage`: rate × weight decay × steps. AdamW's may have 1 − β₁ and 1 − β₂.
    point: Point
    steps: int
    gpu: bool
    #: Further arguments of ShampooW.
    options: dict[str, Any]
    weights: int

    @property
    def cosine(self) -> keras_lrr.CosineAnnealing:
        return keras_lrr.CosineAnnealing(
            self.point["rate"], self.steps, warmup_steps=self.steps // 20
        )

    @property
    def decay(self) -> float:
        return self.point["shrinkage"] / (self.point["rate"] * self.steps)


class Contender(NamedTuple):
    label: str
    make: Callable[[Setting], keras.optimizers.Optimizer]
    #: Where the search starts, on every workload.
    rate: float


def _adamw(s: Setting) -> Any:
    betas = 1 - s.point.get("1-beta_1", 0.1), 1 - s.point.get("1-beta_2", 1 - _BETA_2)
    return keras.optimizers.AdamW(s.cosine, s.decay, *betas, epsilon=1e-8)


def _muon(s: Setting) -> Any:
    return peers.Muon(
        s.cosine, weight_decay=s.decay, adam_weight_decay=s.decay, adam_beta_2=_BETA_2
    )


def _schedule_free(s: Setting) -> Any:
    # A schedule does the warm-up, so that the decay warms up too.
    rate = keras_lrr.StepDecay(s.point["rate"], s.steps, factor=1, warmup_steps=s.steps // 20)
    return peers.ScheduleFreeAdamW(rate, beta_2=_BETA_2, weight_decay=s.decay)


def _adagradw(s: Setting) -> Any:
    return keras_lrr.AdaGradW(s.cosine, s.decay)


def _wuc_adam(s: Setting) -> Any:
    return keras_lrr.WuCAdam(
        1e-4, s.point["rate"], total_steps=s.steps, beta_2=_BETA_2, weight_decay=s.decay
    )


def _shampoow(s: Setting) -> Any:
    return keras_lrr.ShampooW(s.cosine, s.decay, **s.options)


def _shampoow_fast(s: Setting) -> Any:
    return _shampoow(s._replace(options=methods.METHODS["shampoow-fast"].arguments | s.options))


def guided(name: str, s: Setting) -> Any:
    """What `keras-lrr compare` would train with. The point plays no part."""
    recipe = guide.settle(methods.default_recipe(name, epochs=1), s.steps, s.weights, s.gpu)
    return methods.build_optimizer(recipe, s.steps)


CONTENDERS = {
    "adamw": Contender("AdamW", _adamw, 8e-3),
    "muon": Contender("Muon", _muon, 1.6e-2),
    "schedule-free": Contender("ScheduleFreeAdamW", _schedule_free, 1.6e-2),
    "adagradw": Contender("AdaGradW", _adagradw, 8e-3),
    "wuc-adam": Contender("WuC-Adam", _wuc_adam, 8e-3),
    "shampoow": Contender("ShampooW", _shampoow, 1.6e-2),
    "shampoow-fast": Contender("ShampooW, fast", _shampoow_fast, 1.6e-2),
}
