"""The one training loop, what it trains, and where."""
