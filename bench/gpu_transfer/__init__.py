"""One-way transfers of a CUDA tensor between two Python processes. docs/benchmarks.md gives the method."""
