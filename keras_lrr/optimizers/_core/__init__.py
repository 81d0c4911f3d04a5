"""What every optimizer shares: the order of a step, clipping, decay, state and config."""
