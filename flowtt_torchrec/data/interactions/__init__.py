"""Logs of users and items, such as Amazon reviews and MovieLens: reading, preparing and batching them."""
