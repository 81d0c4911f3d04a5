"""The part of AutoShampoo's rule that matrices and vectors share: how far a step goes.

Everything here works element by element. A matrix has one entry, for its root mean square, and
a vector has one for each of its elements. State that is all zeros is a fresh start.
"""

from typing import Any, NamedTuple

from keras_lrr.optimizers._backend import Tensor, backend
from keras_lrr.optimizers._matrix import vanishing

_WARMUP_STEPS = 50
#: After this many updates the steps and the lead fade, with these powers of t.
_FADE_START, _STEP_FADE, _LEAD_FADE = 200, 0.65, 0.35
#: The share of a step that the weights take at once. They take the rest as the average moves.
_LEAD = 0.2
#: The running average spans about the last t / _AVERAGING updates.
_AVERAGING = 3
#: The share that a new gradient gets in v.
_SQUARE_SHARE = 0.02


def fade(share: Tensor, xp: Any) -> Tensor:
    """Return f from 1/t. It is 1 for the first updates, and then falls in proportion to 1/t."""
    return xp.clip(_FADE_START * share, 0.0, 1.0)


class Phase(NamedTuple):
    """What depends on the update's number alone."""

    #: 1/t, and the share that a new gradient gets in v.
    share: Tensor
    square_share: Tensor
    #: ρ for an ordinary gradient, and ℓ.
    size: Tensor
    lead: Tensor

    @classmethod
    def at(cls, t: Tensor, xp: Any = backend.scalars) -> "Phase":
        share = 1 / t
        log_fade = xp.log(fade(share, xp))
        size = xp.clip(t * (1 / _WARMUP_STEPS), 0.0, 1.0) * xp.exp(_STEP_FADE * log_fade)
        lead = _LEAD * xp.exp(_LEAD_FADE * log_fade)
        return cls(share, xp.clip(share, _SQUARE_SHARE, 1.0), size, lead)


class GradientSize(NamedTuple):
    """What is remembered of the gradients' sizes."""

    #: v, over the recent updates.
    mean_square: Tensor
    #: The mean over the whole run.
    usual: Tensor

    def after(self, size: Tensor, phase: Phase) -> "GradientSize":
        change = size * size - self.mean_square
        mean_square = self.mean_square + phase.square_share * change
        return GradientSize(mean_square, vanishing.usual_size(self.usual, size, phase.share))

    def inverse(self) -> Tensor:
        """Return 1/√v."""
        return backend.rsqrt(self.mean_square + vanishing.TINY)

    def activity(self, size: Tensor) -> Tensor:
        return vanishing.activity(self.usual, size)


class Averaging(NamedTuple):
    """The factors of M ← keep·M + gather·U, and then of w ← w + lead·U + follow·M."""

    keep: Tensor
    gather: Tensor
    lead: Tensor
    follow: Tensor

    @classmethod
    def at(cls, phase: Phase, activity: Tensor, rate: Tensor) -> "Averaging":
        size, lead = activity * phase.size, phase.lead
        pull = activity * (_AVERAGING * phase.share)
        keep = 1 / (1 + pull)
        return cls(keep, keep * size, -rate * lead * size, -rate * (1 - lead) * pull)

    def step(self, u: Tensor, w: Tensor, momentum: Tensor) -> tuple[Tensor, Tensor]:
        """The new w and M. A direction that is not finite reaches the weights, but never M."""
        w = backend.add_scaled(w, u, self.lead)
        momentum *= self.keep
        momentum = backend.add_scaled(momentum, backend.finite_part(u), self.gather)
        return backend.add_scaled(w, momentum, self.follow), momentum
