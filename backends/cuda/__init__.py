"""The CUDA runtime, its compiler, and the emulator that checks CUDA source on the host."""
