"""What to run: recipes, the optimizers by name, the tuning guide and the papers' tables."""
