"""Tables, plots and progress, made from records alone."""
