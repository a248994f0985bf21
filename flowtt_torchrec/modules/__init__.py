"""Table configs and the unsharded collection."""
