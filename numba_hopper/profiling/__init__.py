"""Timelines of a launch, and plots of layouts."""
