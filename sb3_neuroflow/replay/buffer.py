"""SB3's ``ReplayBuffer`` interface over linked sequences with hidden states."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import psutil
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neuroflow.replay.sequences import Sequences, Walk
from sb3_neuroflow.replay.table import Schema
from sb3_neuroflow.replay.views import ArrayViews
from sb3_neuroflow.replay.windows import Windows
from sb3_neuroflow.spaces import action_type
from sb3_neuroflow.spaces.observations import ElapsedTime, Observation, ObservationLayout, Parts
from sb3_neuroflow.spaces.team import IDLE

Infos = Sequence[dict[str, Any]]

MAX_CAPACITY = 10**9  # node numbers are 32-bit
MASK = "mask"
_DERIVED = ("_layout", "_actions", "_columns", "_collected_with", "device", "sequences")  # rebuilt, and so not saved


class Past(NamedTuple):
    """What a model that collects knows about a step, and SB3's ``add`` has no argument for."""

    memories: np.ndarray
    previous_action: np.ndarray
    has_past: np.ndarray


class Step(NamedTuple):
    """One step of each env, checked and in its inner form."""

    parts: Parts
    next_parts: Parts
    stored: np.ndarray
    signals: np.ndarray
    done: np.ndarray
    masks: np.ndarray | None
    next_masks: np.ndarray | None


class Logs(NamedTuple):
    """Episodes in their inner form, one after another."""

    parts: Parts
    stored: np.ndarray
    signals: np.ndarray
    masks: np.ndarray | None
    # One row for each episode:
    lengths: np.ndarray
    last_parts: Parts
    last_masks: np.ndarray | None
    terminal: np.ndarray


class SequenceReplayBuffer(ArrayViews):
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
        self._collected_with: Past | None = None
        self.action_dim = self._actions.size

    def _empty_sequences(self) -> Sequences:
        seen: Schema = {self._columns[key]: ((part.size,), part.dtype) for key, part in self._layout.parts.items()}
        if self.uses_masks:
            seen[MASK] = ((self._actions.n_features,), bool)
        return Sequences(self.capacity, seen, self._step_columns())

    def _step_columns(self) -> Schema:
        return {
            "action": ((self._actions.size,), self._actions.stored_dtype),
            "signals": ((1 + self.has_cost,), np.float32),
            "done": ((), np.float32),
            "timeout": ((), np.float32),
            "memories": ((sum(self.state_widths),), np.float32),
            "priority": ((), np.float32),
        }

    def reset(self) -> None:
        self.sequences = self._empty_sequences()
        self.sequences.cut(self.n_envs)
        self.collected = 0  # steps that a model added itself; these count towards `learning_starts`
        self.unfitted = 0  # newest steps that the model's statistics have not seen
        self.unfitted_logs = 0  # the same for logged steps
        self.stale: list[np.ndarray] = []  # rows whose memories, and those after them, must be computed
        self.owner = ""  # the identity of the networks that the memories belong to

    def add(
        self,
        obs: Observation,
        next_obs: Observation,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Infos,
    ) -> None:
        """Add one step of each env, as in SB3: raw observations, and Box actions scaled to [-1, 1].

        Masks go in ``info["action_mask"]`` and ``info["next_action_mask"]``, and costs in ``info["cost"]``.
        """
        past, self._collected_with = self._collected_with, None
        parts, next_parts = self._layout.read(obs)[0], self._layout.read(next_obs)[0]
        sizes: set[float] = {len(rows) for rows in (*parts.values(), *next_parts.values())}
        sizes |= {np.size(action) / self.action_dim, np.size(reward), np.size(done), len(infos)}
        if sizes != {self.n_envs}:
            raise ValueError(
                f"add() takes one observation, action, reward, done and info for each of {self.n_envs} envs."
            )
        stored, ended = np.reshape(action, (self.n_envs, -1)), np.asarray(done, dtype=bool).reshape(-1)
        self._actions.check_stored(stored)
        masks = next_masks = None
        if self.uses_masks:
            if not all("action_mask" in info and "next_action_mask" in info for info in infos):
                raise ValueError("This model uses action masks: put 'action_mask' and 'next_action_mask' in each info.")
            masks = self._actions.read_masks([info["action_mask"] for info in infos], self.n_envs)
            next_masks = np.array([info["next_action_mask"] for info in infos], dtype=bool).reshape(masks.shape)
        self._append(
            Step(parts, next_parts, stored, self.read_signals(reward, infos), ended, masks, next_masks), infos, past
        )

    def add_collected(self, step: Step, infos: Infos, past: Past) -> None:
        """Add a model's own step. It goes through ``add``, to be checked again, only if that has been overridden."""
        if getattr(self.add, "__func__", None) is _STOCK_ADD:
            self._append(step, infos, past)
            return
        if step.masks is not None and step.next_masks is not None:
            infos = [
                info | dict(action_mask=now, next_action_mask=then)
                for info, now, then in zip(infos, step.masks, step.next_masks, strict=True)
            ]
        action = step.stored if self._actions.shape else step.stored[:, 0]
        self._collected_with = past
        try:
            self.add(
                self._layout.join(step.parts),
                self._layout.join(step.next_parts),
                action,
                step.signals[:, 0],
                step.done,
                infos,
            )
        finally:
            self._collected_with = None

    def read_signals(self, reward: ArrayLike, infos: Infos, when: str = "") -> np.ndarray:
        """Rewards and negated costs, (n_envs, signals), checked."""
        signals = np.empty((self.n_envs, 1 + self.has_cost), np.float32)
        signals[:, 0] = reward
        for env, info in enumerate(infos if self.has_cost else ()):
            if "cost" not in info and IDLE not in info:
                raise ValueError(
                    f"cost_limit is set, but env {env} gave no info['cost']{when}. "
                    "Report a cost at every step (0 if there is none), or drop cost_limit."
                )
            signals[env, 1] = -np.asarray(info.get("cost", 0), dtype=np.float32).item()
        if np.count_nonzero(np.isfinite(signals)) != signals.size:
            env, signal = np.argwhere(~np.isfinite(signals))[0]
            name = ("reward", "cost")[signal]
            raise ValueError(f"The {name} of env {env}{when} is not finite (NaN or infinity). Fix the env.")
        return signals

    def _append(self, step: Step, infos: Infos, past: Past | None) -> None:
        if not any(IDLE in info for info in infos):
            self._append_all(step, infos, past)
            return
        active = np.array([IDLE not in info for info in infos])

        def theirs(x: Any) -> Any:
            if isinstance(x, dict):
                return {key: rows[active] for key, rows in x.items()}
            return None if x is None else x[active]

        with self.sequences.only(active):
            if active.any():
                step = Step(*map(theirs, step))
                self._append_all(step, [x for x in infos if IDLE not in x], past and Past(*map(theirs, past)))

    def _append_all(self, step: Step, infos: Infos, past: Past | None) -> None:
        seen, next_seen = self._seen(step.parts, step.masks), self._seen(step.next_parts, step.next_masks)
        continues, before = self.sequences.continues(seen), self.sequences.newest
        timeout = np.zeros(len(infos), np.float32)
        if self.handle_timeout_termination:
            for env in step.done.nonzero()[0].tolist():
                timeout[env] = bool(infos[env].get("TimeLimit.truncated"))
        row = seen | dict(action=step.stored, signals=step.signals, done=step.done, timeout=timeout, priority=_ZERO)
        if past is None:
            rows = self.sequences.append(row | {"memories": _ZERO}, next_seen, step.done, continues, None)
            self.stale += [rows, before[continues]]
        else:
            row["memories"], known = past.memories, {"has_past": past.has_past, "previous_action": past.previous_action}
            rows = self.sequences.append(row, next_seen, step.done, continues & past.has_past, known)
            self.collected += len(rows)
        starting = rows[~self.sequences.steps["has_past"][rows]]
        self.sequences.steps["previous_action"][starting] = self._actions.nothing
        self.unfitted += len(rows)

    def add_logs(self, logs: Logs) -> None:
        """Keep whole episodes for good, beside the ``capacity``."""
        if shortage := self.memory_shortage(self.sequences.count - self.logged, len(logs.stored)):
            raise ValueError(shortage)
        lasts = logs.lengths.cumsum() - 1
        firsts, done = lasts + 1 - logs.lengths, np.zeros(len(logs.stored), np.float32)
        done[lasts] = 1
        timeout, has_past, previous = done.copy(), np.roll(done == 0, 1), np.roll(logs.stored, 1, 0)
        timeout[lasts], previous[firsts] = ~logs.terminal, self._actions.nothing
        step = self._seen(logs.parts, logs.masks) | dict(action=logs.stored, signals=logs.signals, done=done)
        step |= dict(timeout=timeout, has_past=has_past, previous_action=previous, memories=_ZERO, priority=_ZERO)
        self._before_rows_move(len(logs.stored))
        self.stale.append(self.sequences.keep(step, self._seen(logs.last_parts, logs.last_masks), logs.lengths))
        self.unfitted_logs += len(logs.stored)

    def _before_rows_move(self, more_logged: int = 0) -> None:
        count = self.sequences.count
        if count > self.logged and any((rows >= self.logged).any() for rows in self.stale):
            self.stale = [np.arange(count + more_logged)]

    def take_unfitted(self) -> np.ndarray:
        """The rows that the model's statistics have not seen. They count as seen from now on."""
        logs = np.arange(self.logged - self.unfitted_logs, self.logged)
        rows, self.unfitted, self.unfitted_logs = np.concatenate((logs, self.sequences.latest(self.unfitted))), 0, 0
        return rows

    def continues(self, parts: Parts, masks: np.ndarray | None) -> np.ndarray:
        """Which envs' newest stored steps led to these observations."""
        return self.sequences.continues(self._seen(parts, masks))

    def _seen(self, parts: Parts, masks: np.ndarray | None) -> Parts:
        seen = {column: parts[key] for key, column in self._columns.items()}
        return seen if masks is None else seen | {MASK: masks}

    def windows(
        self, starts: np.ndarray, length: int, changing: Sequence[str] = ()
    ) -> tuple[Windows[np.ndarray], Walk]:
        """The windows that begin at the rows ``starts``, and where each of their rows is stored."""
        walk, steps = self.sequences.walk(starts, length), self.sequences.steps
        seen, is_step = self.sequences.observations(walk), (~walk.is_end).astype(np.float32)
        earlier = self.sequences.earlier(walk.rows[:1]) if changing else walk.rows
        windows = Windows(
            observations={key: seen[column] for key, column in self._columns.items()},
            earlier={key: steps[self._columns[key]].take(earlier, 0) for key in changing},
            masks=seen.get(MASK),
            actions=np.concatenate(
                (steps["previous_action"].take(walk.rows[:1], 0), steps["action"].take(walk.rows, 0))
            ),
            has_past=np.concatenate((steps["has_past"].take(walk.rows[:1]), is_step[:-1])),
            is_step=is_step,
            signals=steps["signals"].take(walk.rows, 0),
            survives=(steps["done"].take(walk.rows) <= steps["timeout"].take(walk.rows)).astype(np.float32),
            memories=steps["memories"].take(walk.rows[:1], 0),
        )
        return windows, walk

    def write_memories(self, walk: Walk, after: np.ndarray) -> None:
        """Store the memories ``after`` each of a walk's first rows as those before the steps that follow them."""
        steps = min(len(after), len(walk.rows) - 1)
        joined = ~(walk.is_end[:steps] | walk.is_end[1 : steps + 1])
        self.sequences.steps["memories"][walk.rows[1 : steps + 1][joined]] = after[:steps][joined]

    def imagine(self, windows: Windows[np.ndarray], walk: Walk, rng: np.random.Generator) -> None:
        """Change, in place, windows that values are about to be learned from. Hindsight does."""

    def raw_parts(self, rows: np.ndarray, keys: Collection[str], imagined: bool = False) -> Parts:
        """:param imagined: as the learner would typically see them, after ``imagine``"""
        return {key: self.sequences.steps[self._columns[key]][rows] for key in keys}

    def outcomes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The signals of these rows, and which of them led to a terminal state."""
        steps = self.sequences.steps
        return steps["signals"][rows], steps["done"][rows] > steps["timeout"][rows]

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Single transitions in SB3's form, for code that expects them. Training uses ``windows``."""
        if not self.sequences.count:
            raise ValueError("The replay buffer is empty. Collect or add some steps first.")
        rng = np.random.default_rng(np.random.randint(2**31))  # noqa: NPY002
        windows, walk = self.windows(rng.integers(self.sequences.count, size=batch_size), 2)
        self.imagine(windows, walk, rng)

        def observations(t: int) -> Any:
            obs = self._normalize_obs(self._layout.join({k: x[t] for k, x in windows.observations.items()}), env)
            return {k: self.to_torch(x) for k, x in obs.items()} if isinstance(obs, dict) else self.to_torch(obs)

        rewards = self._normalize_reward(windows.signals[0, :, :1], env)
        actions, dones = windows.actions[1], 1 - windows.survives[0, :, None]
        samples = DictReplayBufferSamples if self._layout.is_dict else ReplayBufferSamples
        return samples(observations(0), self.to_torch(actions), observations(1), *map(self.to_torch, (dones, rewards)))

    def memory_shortage(self, steps: int, more_logged: int = 0) -> str | None:
        """What to tell the user, if this many steps would not fit in memory beside the logged ones."""
        row_bytes = self.sequences.steps.row_bytes
        needed = (min(steps, self.capacity) + self.logged + more_logged) * row_bytes
        available = psutil.virtual_memory().available + self.sequences.count * row_bytes
        if needed <= available:
            return None
        return (
            f"The replay buffer would need {needed / 1e9:.2f}GB of memory, hidden states included, and only "
            f"{available / 1e9:.2f}GB is free. Use a buffer_size below {available // row_bytes:,}"
            f"{', less the number of logged steps' if self.logged + more_logged else ''}."
        )

    def adapt(self, n_envs: int, capacity: int) -> None:
        """Go on with another number of envs or another size. No step is dropped."""
        capacity = -(-max(capacity, self.sequences.count - self.logged) // n_envs) * n_envs
        if capacity != self.capacity:
            self._before_rows_move()
            self.sequences.resize(capacity)
        if n_envs != self.n_envs:
            self.sequences.cut(n_envs)
        self.n_envs, self.capacity = n_envs, capacity

    def hold_memories(self, widths: tuple[int, int]) -> None:
        """Go on with networks of other sizes. Their memories are computed before the next update."""
        self.sequences.steps.clear("memories", (sum(widths),))
        self.state_widths, self.owner = widths, ""

    def as_saved(self) -> dict[str, Any]:
        """Its attributes, a subclass's too, with the filled rows as plain arrays."""
        state = {name: value for name, value in vars(self).items() if name not in _DERIVED}
        return state | {
            "stale": [np.concatenate(self.stale)] if self.stale else [],
            "sequences": self.sequences.as_saved(),
        }

    @classmethod
    def from_saved(cls, state: dict[str, Any]) -> Self:
        buffer = cls.__new__(cls)
        vars(buffer).update(state, device=th.device("cpu"))
        buffer._describe_spaces()
        buffer.sequences = buffer._empty_sequences()
        buffer.sequences.restore(state["sequences"])
        return buffer


_STOCK_ADD = SequenceReplayBuffer.add
_ZERO = np.zeros((), np.float32)
