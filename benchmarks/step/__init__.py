"""Times one optimizer step against the peers: `python -m benchmarks.step --help`."""
