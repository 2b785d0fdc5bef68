"""The GPU's driver, its kernel and the CUDA toolkit."""

from sparkfleet.cuda.role import driver

__all__ = ["driver"]
