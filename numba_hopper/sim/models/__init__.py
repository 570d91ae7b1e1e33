"""The semantics of each instruction, one module per family. `registry` explains how to write a model."""
