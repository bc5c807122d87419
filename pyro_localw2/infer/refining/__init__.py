"""The likelihood stage: transport finds the population, and the likelihood finishes it."""
