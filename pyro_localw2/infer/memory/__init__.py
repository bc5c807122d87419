"""What a fit remembers of its study, so that other subjects are read as the fitted ones were."""
