"""Steps that rewrite what statements compute, so that it takes less work."""
