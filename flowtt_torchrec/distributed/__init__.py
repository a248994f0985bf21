"""The sharder, the sharded collection and its optimizer, planner costs and checkpoints."""
