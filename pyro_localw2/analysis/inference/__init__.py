"""What the likelihood says beyond its maximum: profiles, posteriors, and the next study."""
