"""Plans for chains of nests: what to recompute, what to fuse, and in which tiles."""

from loopwright.kernels.planning.fused.forms import plans

__all__ = ["plans"]
