"""From a loop nest to a tree of statements and expressions."""
