"""The search: driver, strategies, workers and store."""
