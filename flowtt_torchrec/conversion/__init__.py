"""`compress`, which may take its tables from anything that the other layers have saved."""
