"""The commands of `python -m numba_hopper`."""
