"""The fast path: record a fixed sequence of torch operations once, then replay it in one Numba call.

An update is some 300 small tensor operations, and calling them costs torch several times what computing them does.
A tape needs no C++ compiler and takes a fraction of a second to record. Only ``acceleration.py`` imports this folder,
and everything runs on plain torch without it.
"""
