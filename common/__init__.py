"""What every layer shares: errors, files, caches and display hooks."""
