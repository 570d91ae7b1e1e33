"""Data layouts in shared memory, registers, tensor memory and TMA boxes. Plain Python."""
