"""What the `keras-lrr` command does: recipe → data and model → `fit` → run record → report."""
