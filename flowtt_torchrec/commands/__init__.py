"""One module for each subcommand of `flowtt`."""
