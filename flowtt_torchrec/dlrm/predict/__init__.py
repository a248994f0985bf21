"""`flowtt predict`: scores a file with the checkpoint of a `flowtt train` run."""
