"""One module for each subcommand of `flowtt`. Those with many flags import torch only once they run."""
