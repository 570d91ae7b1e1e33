"""Turns on `nh.simulate_all` for `NUMBA_HOPPER_SIMULATE=1`, when the process first imports a `cuda` module.

`numba_hopper.pth` imports this at startup only if the variable is set. It is outside the package, so that a
process which never imports Numba does not pay for it.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_pending = {"numba.cuda", "numba_cuda_mlir.cuda"}


def _enable_simulation() -> None:
    importlib.import_module("numba_hopper")  # which enables it last, if this import is nested in its own
    drop_in = sys.modules.get("numba_hopper.runtime.drop_in")
    if drop_in and hasattr(drop_in, "enable_from_environment"):
        drop_in.enable_from_environment()


class _PostImportHook:
    """A finder that finds nothing itself, but runs `_enable_simulation` after a pending module's code."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _pending:
            return None
        _pending.remove(name)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_enable(module: ModuleType) -> None:
                execute(module)
                _enable_simulation()

            spec.loader.exec_module = execute_and_enable  # type: ignore[method-assign]
        return spec


def install() -> None:
    """Enable the simulation as soon as there is a `cuda` module to patch."""
    if _pending & sys.modules.keys():
        _enable_simulation()
    if not any(isinstance(finder, _PostImportHook) for finder in sys.meta_path):
        sys.meta_path.insert(0, _PostImportHook())
