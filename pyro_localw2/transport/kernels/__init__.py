"""The compiled side of transport. Importing any of these modules imports numba."""
