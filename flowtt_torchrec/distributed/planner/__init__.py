"""A sharding planner that knows what TT tables cost."""
