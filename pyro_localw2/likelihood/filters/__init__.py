"""The likelihood of random dynamics: Gaussian and particle filters."""
