"""Time to accuracy: how long each optimizer takes to match a tuned AdamW."""
