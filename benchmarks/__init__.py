"""Long measurements. Run one with ``python -m benchmarks.<name>``."""
