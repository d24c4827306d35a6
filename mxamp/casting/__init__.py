"""Which operators run in which precision, and putting the casts in."""
