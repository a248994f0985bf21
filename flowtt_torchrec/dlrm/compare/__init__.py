"""`flowtt compare`: what compression costs on the user's data, and which size to take."""
