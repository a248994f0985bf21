"""Inference: the form that each table takes within a memory budget, and the module that serves them."""
