"""Histograms of integers."""
