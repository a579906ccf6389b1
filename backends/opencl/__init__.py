"""The OpenCL runtime, and what it takes to trust a driver."""
