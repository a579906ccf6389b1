"""The native device: C source, built for this CPU by its own compiler, and called in this process."""
