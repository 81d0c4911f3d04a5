"""What the optimizers that precondition matrices share, and their preconditioners."""
