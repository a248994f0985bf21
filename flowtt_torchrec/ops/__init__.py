"""The pooled lookup over TT cores, its backends and the update of the cores."""
