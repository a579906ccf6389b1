"""Schedules, results and dispatchers as HTML and as pictures, for Jupyter and for `loopwright report`."""
