"""The code that exported Python modules are put together from. It may import NumPy and the device's bindings only."""
