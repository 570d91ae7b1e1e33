"""What several kernel families use: argument validation, and strided copies and fills."""
