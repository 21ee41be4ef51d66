"""One-way transfers of a CUDA tensor between two Python processes. docs/benchmarking.md gives the method."""
