"""The compiler back end, on numba-cuda. Importing it registers the library's types, lowerings and hooks.

- Typing, with no llvmlite: `calls` resolves each call to a `Plan`, using the constants that `constants`
  folds; `specialization` types device functions.
- `emitters` write LLVM IR, and record `kernel_metadata` on the module.
- `verifier` checks that metadata against the assembled kernel, and `kernel` against each launch.
- `launching`, `offline` and `disk_cache` are the entry points of the runtime.
- `numba_internals` has every private name of Numba and every patch.
"""

# ruff: noqa: F401  (imported for what they register)
from numba_hopper.lowering import numpy_compatibility  # must precede the imports of numba-cuda

# isort: split
from numba_hopper.lowering import disk_cache, kernel
from numba_hopper.lowering.emitters import (
    atomics,
    functions,
    instructions,
    narrow_floats,
    pointers,
    primitives,
    records,
    tensor_maps,
    timeline,
)
