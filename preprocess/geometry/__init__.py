"""The mesh types, and Numba kernels for topology, closest points and simplification."""
