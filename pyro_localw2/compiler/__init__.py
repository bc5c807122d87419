"""From a right-hand side in torch to machine code: tracing, derivatives and the cache."""
