"""From the tree to OpenCL, CUDA or C."""
