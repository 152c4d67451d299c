"""Experience, kept in order and with the states that go with it."""

from sb3_neuroflow.replay.buffer import SequenceReplayBuffer

__all__ = ["SequenceReplayBuffer"]
