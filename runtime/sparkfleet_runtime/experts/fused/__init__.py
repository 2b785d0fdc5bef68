"""Our own expert kernels: the CUDA sources, their build, and the choice of block shapes."""
