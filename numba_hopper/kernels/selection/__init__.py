"""Selection of the largest elements of each row."""
