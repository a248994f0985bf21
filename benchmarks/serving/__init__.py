"""The latency and memory of `prepare_for_inference`."""
