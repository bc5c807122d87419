"""What simulations say of a transport fit: its standard errors, and its flat directions."""
