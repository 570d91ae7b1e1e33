"""Global, shared and local memory, and the arrays and pointers through which a kernel accesses them."""
