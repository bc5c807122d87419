"""Fixed-step solvers for diffusions with jumps."""
