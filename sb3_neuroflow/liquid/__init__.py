"""Sparse liquid networks. Nothing here knows of Stable-Baselines3."""
