"""What the steps that reorder iterations share: a nest taken apart, its dependences, and its orders."""
