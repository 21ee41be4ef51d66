"""A model's weights go from one process to another on one GPU. docs/building.md gives the method."""
