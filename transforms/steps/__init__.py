"""The steps. Each is a function of a Schedule that returns the transformed kernel, or another Schedule."""
