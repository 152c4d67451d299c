"""Timings of each interface beside its peer."""
