"""The building blocks, written once in kernel Python for the compiler and the simulator."""
