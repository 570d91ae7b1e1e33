"""The llvmlite side of the compiler: each module registers planners or lowerings for one kind of value."""
