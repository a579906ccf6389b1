"""`autotuned`: tuned Programs behind loopy's executor interface."""
