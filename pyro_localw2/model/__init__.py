"""A user's model: its sites, `observe`, and the bound model, which alone runs it."""
