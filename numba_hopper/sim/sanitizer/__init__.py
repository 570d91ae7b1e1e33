"""Shadow memory, race detection, deadlock detection and their reports."""
