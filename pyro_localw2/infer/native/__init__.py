"""Simulate a study from native code, in place of its model."""
