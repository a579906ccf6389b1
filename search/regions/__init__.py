"""Search a large program one region at a time."""
