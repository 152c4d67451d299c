"""Experience, kept in order and with the states that go with it."""

from sb3_neuroflow.replay.buffer import SequenceReplayBuffer
from sb3_neuroflow.replay.hindsight import HindsightBuffer

__all__ = ["HindsightBuffer", "SequenceReplayBuffer"]
