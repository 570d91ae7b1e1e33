pytest_plugins = ["pytest_numba_hopper"]
