"""SB3's ``ReplayBuffer`` interface over linked sequences with hidden states."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neuroflow import files
from sb3_neuroflow.actions import action_type
from sb3_neuroflow.observations import ElapsedTime, ObservationLayout, Parts
from sb3_neuroflow.replay.sequences import Sequences, Walk
from sb3_neuroflow.replay.table import Schema

MAX_CAPACITY = 10**9  # node numbers are 32-bit
MASK = "mask"


class Windows(NamedTuple):
    """Stretches of experience, time first. A row is a step, or the last observation of a sequence."""

    observations: dict[str, Any]  # raw parts, (T, B, size)
    actions: Any  # (T + 1, B, size): the action before each row, and so the one in it at the next index
    has_past: Any  # 0 where a row starts an episode, (T, B)
    is_step: Any  # (T, B)
    signals: Any  # reward, then negated cost, (T, B, S)
    survives: Any  # 0 where the step led to a terminal state, (T, B)
    states: Any  # the actor's and the critic's state before the first row, (1, B, width)
    masks: Any = None  # (T, B, n_features)

    def flat(self) -> list[Any]:
        return [*self.observations.values(), *(self[1:-1] if self.masks is None else self[1:])]

    @classmethod
    def from_flat(cls, arrays: Sequence[Any], keys: list[str]) -> "Windows":
        return cls(dict(zip(keys, arrays, strict=False)), *arrays[len(keys) :])


class SequenceReplayBuffer(ReplayBuffer):
    """Keeps each env's steps in order, with the actor's and the critic's state from before each step.

    A step continues a sequence only if it starts from the observation that the env's last step led
    to. Steps added without states, such as demonstrations, get them before the next update.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        state_widths: tuple[int, int] = (0, 0),
        elapsed_time: ElapsedTime = None,
        uses_masks: bool = False,
        has_cost: bool = False,
    ) -> None:
        # ReplayBuffer.__init__ is skipped because it allocates everything at once.
        self.observation_space, self.action_space = observation_space, action_space
        self.device, self.n_envs = get_device(device), n_envs
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        self.state_widths, self.elapsed_time = state_widths, elapsed_time
        self.uses_masks, self.has_cost = uses_masks, has_cost
        self.capacity = max(buffer_size // n_envs, 1) * n_envs
        self._describe_spaces()
        self.reset()

    def _describe_spaces(self) -> None:
        self._layout = ObservationLayout(self.observation_space, self.elapsed_time)
        self._actions = action_type(self.action_space)
        self._columns = {key: f"obs:{key}" for key in self._layout.parts}
        self.action_dim = self._actions.size

    def reset(self) -> None:
        seen: Schema = {self._columns[key]: ((part.size,), part.dtype) for key, part in self._layout.parts.items()}
        if self.uses_masks:
            seen[MASK] = ((self._actions.n_features,), bool)
        other: Schema = {
            "action": ((self._actions.size,), self._actions.stored_dtype),
            "signals": ((1 + self.has_cost,), np.float32),
            "done": ((), bool),
            "survives": ((), np.float32),
            "states": ((sum(self.state_widths),), np.float32),
            "priority": ((), np.float32),
        }
        self.sequences = Sequences(self.capacity, seen, other)
        self.sequences.cut(self.n_envs)
        self.collected = 0  # steps that a model added itself; these count towards `learning_starts`
        self.unfitted = 0  # newest steps that the model's statistics have not seen
        self.stale: list[np.ndarray] = []  # rows whose states, and those after them, must be computed
        self.owner = ""  # the model whose networks the states belong to

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Sequence[dict[str, Any]],
    ) -> None:
        """Add one step of each env, as in SB3: raw observations, and Box actions scaled to [-1, 1].

        Masks go in ``info["action_mask"]`` and ``info["next_action_mask"]``, and costs in ``info["cost"]``.
        """
        parts, next_parts = self._layout.read(obs)[0], self._layout.read(next_obs)[0]
        sizes: set[float] = {len(rows) for rows in (*parts.values(), *next_parts.values())}
        sizes |= {np.size(action) / self.action_dim, np.size(reward), np.size(done), len(infos)}
        if sizes != {self.n_envs}:
            raise ValueError(
                f"add() takes one observation, action, reward, done and info for each of {self.n_envs} envs."
            )
        stored, done = np.reshape(action, (self.n_envs, -1)), np.asarray(done, dtype=bool).reshape(-1)
        self._actions.check_stored(stored)
        masks = next_masks = None
        if self.uses_masks:
            if not all("action_mask" in info and "next_action_mask" in info for info in infos):
                raise ValueError("This model uses action masks: put 'action_mask' and 'next_action_mask' in each info.")
            masks = self._actions.read_masks([info["action_mask"] for info in infos], self.n_envs)
            next_masks = np.array([info["next_action_mask"] for info in infos], dtype=bool).reshape(masks.shape)
        signals = self.read_signals(reward, infos)
        self.add_checked(parts, next_parts, stored, signals, done, infos, masks, next_masks)

    def read_signals(self, reward: Any, infos: Sequence[dict[str, Any]], when: str = "") -> np.ndarray:
        """Rewards and negated costs, (n_envs, signals), checked."""
        signals = np.empty((self.n_envs, 1 + self.has_cost), np.float32)
        signals[:, 0] = reward
        for env, info in enumerate(infos if self.has_cost else ()):
            if "cost" not in info:
                raise ValueError(
                    f"cost_limit is set, but env {env} gave no info['cost']{when}. "
                    "Report a cost at every step (0 if there is none), or drop cost_limit."
                )
            signals[env, 1] = -np.asarray(info["cost"], dtype=np.float32).item()
        if np.count_nonzero(np.isfinite(signals)) != signals.size:
            env, signal = np.argwhere(~np.isfinite(signals))[0]
            name = ("reward", "cost")[signal]
            raise ValueError(f"The {name} of env {env}{when} is not finite (NaN or infinity). Fix the env.")
        return signals

    def add_checked(
        self,
        parts: Parts,
        next_parts: Parts,
        stored: np.ndarray,
        signals: np.ndarray,
        done: np.ndarray,
        infos: Sequence[dict[str, Any]],
        masks: np.ndarray | None,
        next_masks: np.ndarray | None,
        states: np.ndarray | None = None,
        past: Parts | None = None,
    ) -> None:
        """``add`` for values in their inner form. A model that collects knows the ``states`` and the ``past``."""
        seen, next_seen = self._seen(parts, masks), self._seen(next_parts, next_masks)
        continues = self.sequences.continues(seen)
        if past is not None:
            continues &= past["has_past"]
        survives = ~done
        if self.handle_timeout_termination:
            for env in done.nonzero()[0].tolist():
                survives[env] = infos[env].get("TimeLimit.truncated", False)
        step: dict[str, Any] = seen | dict(
            action=stored, signals=signals, done=done, survives=survives, priority=np.float32(0)
        )
        step["states"], before = 0 if states is None else states, self.sequences.newest
        rows = self.sequences.append(step, next_seen, done, continues, past)
        self.unfitted += len(rows)
        if states is None:
            self.stale += [rows, before[continues]]
        else:
            self.collected += len(rows)

    def continues(self, parts: Parts, masks: np.ndarray | None) -> np.ndarray:
        """Which envs' newest stored steps led to these observations."""
        return self.sequences.continues(self._seen(parts, masks))

    def _seen(self, parts: Parts, masks: np.ndarray | None) -> dict[str, Any]:
        seen = {column: parts[key] for key, column in self._columns.items()}
        return seen | {MASK: masks} if self.uses_masks else seen

    def windows(self, starts: np.ndarray, length: int) -> tuple[Windows, Walk]:
        """The windows that begin at the rows ``starts``, and where each of their rows is stored."""
        walk, steps = self.sequences.walk(starts, length), self.sequences.steps
        seen, is_step = self.sequences.observations(walk), (~walk.is_end).astype(np.float32)
        windows = Windows(
            observations={key: seen[column] for key, column in self._columns.items()},
            masks=seen.get(MASK),
            actions=np.concatenate(
                (steps["previous_action"].take(walk.rows[:1], 0), steps["action"].take(walk.rows, 0))
            ),
            has_past=np.concatenate((steps["has_past"].take(walk.rows[:1]), is_step[:-1])),
            is_step=is_step,
            signals=steps["signals"].take(walk.rows, 0),
            survives=steps["survives"].take(walk.rows),
            states=steps["states"].take(walk.rows[:1], 0),
        )
        return windows, walk

    def write_states(self, walk: Walk, after: np.ndarray) -> None:
        """Store the states ``after`` each of a walk's first rows as those before the steps that follow them."""
        steps = min(len(after), len(walk.rows) - 1)
        joined = ~(walk.is_end[:steps] | walk.is_end[1 : steps + 1])
        self.sequences.steps["states"][walk.rows[1 : steps + 1][joined]] = after[:steps][joined]

    def raw_steps(self, rows: np.ndarray, keys: set[str]) -> tuple[Parts, np.ndarray]:
        """Some observation parts and the signals of these rows."""
        steps = self.sequences.steps
        return {key: steps[self._columns[key]][rows] for key in keys}, steps["signals"][rows]

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Single transitions in SB3's form, for code that expects them. Training uses ``windows``."""
        if not self.sequences.count:
            raise ValueError("The replay buffer is empty. Collect or add some steps first.")
        windows, _ = self.windows(np.random.randint(self.sequences.count, size=batch_size), 2)  # noqa: NPY002

        def observations(t: int) -> Any:
            obs = self._normalize_obs(self._layout.join({k: x[t] for k, x in windows.observations.items()}), env)
            return {k: self.to_torch(x) for k, x in obs.items()} if isinstance(obs, dict) else self.to_torch(obs)

        rewards = self._normalize_reward(windows.signals[0, :, :1], env)
        actions, dones = windows.actions[1], 1 - windows.survives[0, :, None]
        samples: Any = DictReplayBufferSamples if self._layout.is_dict else ReplayBufferSamples
        return samples(observations(0), self.to_torch(actions), observations(1), *map(self.to_torch, (dones, rewards)))

    def memory_shortage(self, steps: int) -> str | None:
        """What to tell the user, if this many steps would not fit in memory."""
        row_bytes = self.sequences.steps.row_bytes
        needed = min(steps, self.capacity) * row_bytes
        available = psutil.virtual_memory().available + self.sequences.count * row_bytes
        if needed <= available:
            return None
        return (
            f"The replay buffer would need {needed / 1e9:.2f}GB of memory, hidden states included, and only "
            f"{available / 1e9:.2f}GB is free. Use a buffer_size below {available // row_bytes:,}."
        )

    def adapt(self, n_envs: int, capacity: int) -> None:
        """Go on with another number of envs or another size. No step is dropped."""
        capacity = -(-max(capacity, self.sequences.count) // n_envs) * n_envs
        if capacity != self.capacity:
            if self.stale:  # row numbers are about to change
                self.stale = [np.arange(self.sequences.count)]
            self.sequences.resize(capacity)
        if n_envs != self.n_envs:
            self.sequences.cut(n_envs)
        self.n_envs, self.capacity = n_envs, capacity

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value for name, value in self.__dict__.items() if name not in ("_layout", "_actions", "_columns")
        }
        return state | {"device": th.device("cpu"), "format_version": files.FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        files.check_version(state.pop("format_version"))
        self.__dict__.update(state)
        self._describe_spaces()

    # SB3's attributes. The arrays are (size(), n_envs, ...) and cover the filled rows only.

    def size(self) -> int:
        return self.sequences.count // self.n_envs

    def _by_env(self, column: np.ndarray) -> np.ndarray:
        return column[: self.size() * self.n_envs].reshape(self.size(), self.n_envs, *column.shape[1:])

    def _observations(self, step: int) -> Any:
        if step:
            seen = self.windows(np.arange(self.sequences.count), 2)[0].observations
            return self._layout.join({key: self._by_env(x[1]) for key, x in seen.items()})
        return self._layout.join({key: self._by_env(self.sequences.steps[c]) for key, c in self._columns.items()})

    buffer_size = property(lambda self: self.capacity // self.n_envs)
    pos = property(lambda self: self.sequences.cursor // self.n_envs)
    full = property(lambda self: self.sequences.count == self.capacity)
    observations = property(lambda self: self._observations(0))
    next_observations = property(lambda self: self._observations(1))
    actions = property(lambda self: self._by_env(self.sequences.steps["action"]))
    rewards = property(lambda self: self._by_env(self.sequences.steps["signals"][:, 0]))
    states = property(lambda self: self._by_env(self.sequences.steps["states"]))
    dones = property(lambda self: self._by_env(self.sequences.steps["done"]).astype(np.float32))
    timeouts = property(lambda self: self.dones * self._by_env(self.sequences.steps["survives"]))
