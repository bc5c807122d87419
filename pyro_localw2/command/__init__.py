"""The command ``localw2``."""
