"""Logged episodes: reading them from tables, and checking them for a model."""

from sb3_neuroflow.logs.episodes import Log, Summary, read_episodes

__all__ = ["Log", "Summary", "read_episodes"]
