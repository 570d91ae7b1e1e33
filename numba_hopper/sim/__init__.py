"""The back end that runs kernels on the CPU and detects races, deadlocks and other errors in them.

`driver.run_launch` is the entry point. docs/simulator-internals.md describes the packages.
"""

from numba_hopper.sim.frontend.instruction_calls import is_modelled

__all__ = ["is_modelled"]
