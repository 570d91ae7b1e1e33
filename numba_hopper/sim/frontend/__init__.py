"""Translating a kernel: name resolution, type inference, static checks and instruction dispatch."""
