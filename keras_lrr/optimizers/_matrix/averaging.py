"""The part of AutoShampoo's rule that matrices and vectors share: how far a step goes.

Everything here works element by element. A matrix has one entry, for its root mean square, and
a vector has one for each of its elements. State that is all zeros is a fresh start.
"""

from typing import NamedTuple

from keras_lrr.optimizers._backend import Tensor, backend

xp = backend.xp

_WARMUP_STEPS = 20
#: After this many updates the steps and the lead fade, with these powers of t.
_FADE_START, _STEP_FADE, _LEAD_FADE = 200, 0.65, 0.35
#: The share of a step that the weights take at once. They take the rest as the average moves.
_LEAD = 0.2
#: The running average spans about the last t / _AVERAGING updates.
_AVERAGING = 3
#: The share that a new gradient gets in v.
_SQUARE_SHARE = 0.02
#: A gradient below this fraction of its usual size has vanished.
_VANISHED = 1e-4
# Keeps 0/0 at zero, and is far below any square that float32 can sum.
_TINY = 1e-37


class GradientSize(NamedTuple):
    """What is remembered of the gradients' sizes."""

    #: v, over the recent updates.
    mean_square: Tensor
    #: The mean over the whole run.
    usual: Tensor

    def after(self, size: Tensor, t: Tensor) -> "GradientSize":
        share = 1 / t
        # One huge gradient must not make all the later ones look vanished.
        bounded = xp.where(self.usual > 0, xp.minimum(size, 100 * self.usual), size)
        change = size * size - self.mean_square
        return GradientSize(
            self.mean_square + backend.at_least(share, _SQUARE_SHARE) * change,
            self.usual + share * (bounded - self.usual),
        )

    def inverse(self) -> Tensor:
        """1/√v."""
        return backend.rsqrt(self.mean_square + _TINY)

    def activity(self, size: Tensor) -> Tensor:
        """φ, which is 1 for an ordinary gradient and falls to 0 with one that vanishes."""
        return size / (xp.maximum(size, _VANISHED * self.usual) + _TINY)


class Averaging(NamedTuple):
    """The factors of M ← keep·M + gather·U, and then of w ← w + lead·U + follow·M."""

    keep: Tensor
    gather: Tensor
    lead: Tensor
    follow: Tensor

    @classmethod
    def at(cls, t: Tensor, activity: Tensor, rate: Tensor) -> "Averaging":
        share = 1 / t
        fade = xp.log(xp.clip(_FADE_START * share, 0.0, 1.0))
        size = activity * xp.clip(t * (1 / _WARMUP_STEPS), 0.0, 1.0) * xp.exp(_STEP_FADE * fade)
        lead = _LEAD * xp.exp(_LEAD_FADE * fade)
        pull = activity * _AVERAGING * share
        keep = 1 / (1 + pull)
        return cls(keep, keep * size, -rate * lead * size, -rate * (1 - lead) * pull)

    def step(self, u: Tensor, w: Tensor, momentum: Tensor) -> tuple[Tensor, Tensor]:
        """The new w and M. A direction that is not finite reaches the weights, but never M."""
        w = backend.add_scaled(w, u, self.lead)
        momentum *= self.keep
        momentum = backend.add_scaled(momentum, backend.finite_part(u), self.gather)
        return backend.add_scaled(w, momentum, self.follow), momentum
