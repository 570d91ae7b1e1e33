"""Iterated stencils on two-dimensional grids."""
