"""Telling a gradient that has vanished from one that is merely small.

A step that is scaled to a set size never shrinks by itself, so it must fade with the gradient.
"""

from keras_lrr.optimizers._backend import Tensor, xp

#: A gradient below this fraction of its usual size has vanished.
_VANISHED = 1e-4
#: Keeps 0/0 at zero, and is far below any square that float32 can sum.
TINY = 1e-37


def usual_size(usual: Tensor, size: Tensor, share: Tensor) -> Tensor:
    """Return the mean size over the run, in which the new `size` has this `share`."""
    # One huge gradient must not make all the later ones look vanished.
    bounded = xp.where(usual > 0, xp.minimum(size, 100 * usual), size)
    return usual + share * (bounded - usual)


def activity(usual: Tensor, size: Tensor) -> Tensor:
    """Return φ, which is 1 for an ordinary gradient and falls to 0 with one that vanishes."""
    return size / (xp.maximum(size, _VANISHED * usual) + TINY)
