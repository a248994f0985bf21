"""Click logs: reading, preparing and batching them."""
