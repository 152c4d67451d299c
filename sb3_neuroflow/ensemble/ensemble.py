"""Voting and averaging over trained models."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import get_device

from sb3_neuroflow import acceleration, checks
from sb3_neuroflow.acting.answers import Question, Values, ask_trajectory
from sb3_neuroflow.acting.controller import override_previous
from sb3_neuroflow.ensemble import combining, sources
from sb3_neuroflow.ensemble.answers import MeanAnswers, policies_to_ask
from sb3_neuroflow.ensemble.controller import EnsembleController
from sb3_neuroflow.ensemble.members import ForeignMember, LiquidMember, Member, member_from_saved, private_randomness
from sb3_neuroflow.ensemble.stack import Stack, stacking_key
from sb3_neuroflow.networks.contract import DroppedStateAlarm, read_starts, read_state
from sb3_neuroflow.neuroflow import NeuroFlow
from sb3_neuroflow.spaces import action_type
from sb3_neuroflow.spaces.observations import Observation, ObservationLayout, Parts, count_rows, split_space
from sb3_neuroflow.storage import archive, files, formats

EnsembleState = tuple[Any, ...]  # the previous action's features, then each group's state in its own form


class Opinion(NamedTuple):
    action: np.ndarray
    member_actions: np.ndarray  # with a leading axis of members
    disagreement: np.ndarray  # from 0 to 1, for each observation
    state: EnsembleState


class _Step(NamedTuple):
    parts: Parts
    batched: bool
    before: EnsembleState  # after any resets and overrides
    stored: np.ndarray  # the members' actions, in the order of the groups
    chosen: np.ndarray
    after: EnsembleState


def _one_each[T](name: str, values: Sequence[T] | None, members: int) -> list[T | None]:
    if values is not None and (isinstance(values, str) or not hasattr(values, "__len__") or len(values) != members):
        raise ValueError(f"{name} must be a list with one entry for each of the {members} members, but got {values!r}.")
    return [None] * members if values is None else list(values)


def _as_member(index: int, model: BaseAlgorithm | Member, statistics: sources.Statistics, trusted: bool) -> Member:
    name = f"{index} ({type(model).__name__})"
    if isinstance(model, LiquidMember | ForeignMember):
        return model
    if isinstance(model, NeuroFlow):
        return LiquidMember.of(name, model)
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"Ensemble member {name} is not an SB3 model. For files, use Ensemble.load().")
    try:
        return ForeignMember.of(name, model, sources.read_statistics(statistics, trusted))
    except ValueError as error:
        raise ValueError(f"Cannot use ensemble member {name}: {error}") from error


class Ensemble:
    """Frozen copies of trained models that vote or average. It takes raw observations.

        >>> ensemble = Ensemble.load("runs/*.zip")
        >>> action, state = ensemble.predict(obs, state=state, episode_start=starts, deterministic=True)

    :param models: NeuroFlow models or any others from SB3 and sb3-contrib, with equal spaces
    :param method: "vote" or "probabilities" for discrete actions, "mean" or "median" for a Box; the first by default
    :param weights: one for each member; equal by default
    :param vec_normalize: for each member None, a ``VecNormalize`` or its path; NeuroFlow models carry their own
    :param seed: for the ensemble's own generator, which serves ``deterministic=False``
    :param trusted: allow a ``VecNormalize`` file that holds code, and so let it run anything
    """

    def __init__(
        self,
        models: Sequence[BaseAlgorithm | Member],
        method: str | None = None,
        weights: Sequence[float] | None = None,
        vec_normalize: Sequence[sources.Statistics] | None = None,
        seed: int | None = None,
        device: th.device | str = "cpu",
        *,
        trusted: bool = False,
    ) -> None:
        models = list(models)
        if not models:
            raise ValueError("An ensemble needs at least one member, but the list is empty.")
        statistics = _one_each("vec_normalize", vec_normalize, len(models))
        with private_randomness():
            self.members = [_as_member(i, model, statistics[i], trusted) for i, model in enumerate(models)]
        first = self.members[0]
        self.observation_space, self.action_space = first.policy.observation_space, first.policy.action_space
        for member in self.members:
            for space in ("observation_space", "action_space"):
                if getattr(member.policy, space) != getattr(self, space):
                    raise ValueError(
                        f"Ensemble member {member.name} has the {space} {getattr(member.policy, space)}, but member "
                        f"{first.name} has {getattr(self, space)}. Use members that were trained on the same env."
                    )
        self.actions = action_type(self.action_space)
        methods = combining.methods_for(self.actions)
        self.method = checks.one_of("method", method or methods[0], methods)
        given = [1 if weight is None else weight for weight in _one_each("weights", weights, len(models))]
        self.weights = np.array([checks.number("Each weight", weight, 0) for weight in given])
        self.weights /= checks.number("The sum of the weights", self.weights.sum(), 0, above=True)
        self.uses_action_masks = any(member.uses_masks for member in self.members)
        self._seed, self._rng, self._alarm = seed, np.random.default_rng(seed), DroppedStateAlarm()
        traits = [member.policy.traits for member in self.members if isinstance(member, LiquidMember)]
        teams = (x.policy for x in self.members if getattr(x.policy, "labels", {}).get("agent_choices") is not None)
        self._knows_masks = next(teams, None)
        unread = set.intersection(*(set(x.critic_only) for x in traits)) if len(traits) == len(self) else ()
        clock = next((x.elapsed_time for x in traits if x.elapsed_time is not None), None)
        self.layout = ObservationLayout(split_space(self.observation_space, unread)[0], clock)
        self.to(device)

    def __len__(self) -> int:
        return len(self.members)

    def to(self, device: th.device | str) -> Self:
        """Move every member to ``device``. States stay valid."""
        self.device = get_device(device)
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for i, member in enumerate(self.members):
            member.policy.to(self.device)
            groups[stacking_key(member.policy) if isinstance(member, LiquidMember) else i].append(i)
        self._groups = [
            first
            if isinstance(first := self.members[group[0]], ForeignMember)
            else Stack([self.members[i].policy for i in group])
            for group in groups.values()
        ]
        self._grouped = list(groups.values())
        order = [i for group in self._grouped for i in group]
        self._weights = self.weights[order].astype(np.float32).reshape(-1, 1, 1)
        self._rank = np.argsort(order)
        return self

    def _step(
        self,
        observation: Observation,
        state: EnsembleState | None,
        episode_start: ArrayLike | None,
        deterministic: bool,
        action_masks: ArrayLike | None,
        previous_action: ArrayLike | None,
    ) -> _Step:
        actions, (parts, batched) = self.actions, self.layout.read(observation)
        rows = count_rows(parts)
        if action_masks is None and self._knows_masks is not None:
            action_masks = self._knows_masks.read_masks(None, parts)
        if action_masks is None and self.uses_action_masks:
            raise ValueError(
                "A member was trained with action masks, so the ensemble needs action_masks=env.action_masks()."
            )
        if state is not None and len(state) != 1 + len(self._groups):
            raise ValueError("The state is not this ensemble's. Pass back what its last call returned, or None.")
        masks = None if action_masks is None else actions.read_masks(action_masks, rows)
        starts = np.ones(rows, dtype=bool) if state is None else read_starts(episode_start, rows)
        flags = np.zeros(rows, dtype=bool) if starts is None else starts
        given: EnsembleState = state or (None,) * (1 + len(self._groups))
        previous, memories = given[0], list(given[1:])
        previous = read_state(previous, starts, (rows, actions.n_features))
        if previous_action is not None:
            previous = override_previous(actions, previous_action, rows)

        def noise(*members: int) -> np.ndarray | None:
            return (
                None if deterministic else self._rng.standard_normal((*members, rows, actions.n_features), np.float32)
            )

        results: list[tuple[np.ndarray, np.ndarray]] = []
        after: list[object] = []
        for i, (group, memory) in enumerate(zip(self._groups, memories, strict=True)):
            if isinstance(group, Stack):
                memories[i] = read_state(memory, starts, (group.size, rows, group.width))
                outputs, memory = group.step(parts, previous, memories[i])
                results.append((group.distribution.choose(outputs, noise(group.size), masks), outputs))
            else:
                stored, outputs, memory = group.step(actions, self.layout.join(parts), memory, flags, masks, noise())
                results.append((stored[None], outputs[None]))
            after.append(memory)
        # Only logits are combined, and there is one of those for each feature.
        stored, outputs = (
            results[0][i] if len(results) == 1 else np.concatenate([r[i][..., : actions.n_features] for r in results])
            for i in (0, 1)
        )
        chosen = combining.combine(actions, self.method, stored, outputs, self._weights, noise(), masks)
        return _Step(parts, batched, (previous, *memories), stored, chosen, (actions.features(chosen), *after))

    def predict(
        self,
        observation: Observation,
        state: EnsembleState | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, EnsembleState]:
        """SB3's ``predict``: the action, and the state to pass to the next call."""
        self._alarm.observe(state, episode_start)
        step = self._step(observation, state, episode_start, deterministic, action_masks, None)
        action = self.actions.to_env(step.chosen)
        return action if step.batched else action.squeeze(0), step.after

    def consult(
        self,
        observation: Observation,
        state: EnsembleState | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = True,
        action_masks: ArrayLike | None = None,
        previous_action: ArrayLike | None = None,
    ) -> Opinion:
        """``predict``, with each member's action and their disagreement."""
        return self._opinion(
            self._step(observation, state, episode_start, deterministic, action_masks, previous_action)
        )

    def _opinion(self, step: _Step) -> Opinion:
        actions, stored, chosen, row = self.actions, step.stored, step.chosen, slice(None) if step.batched else 0
        member_actions = actions.to_env(stored[self._rank]).reshape(len(self), len(chosen), *actions.shape)
        disagreement = combining.disagreement(actions, stored, chosen, self._weights)
        return Opinion(actions.to_env(chosen)[row], member_actions[:, row], disagreement[row], step.after)

    def controller(self, deterministic: bool = True, track_values: bool = False) -> EnsembleController:
        """:param track_values: also follow the critics' memories, which the controller's ``ask`` needs"""
        return EnsembleController(self, deterministic, track_values)

    def ask(
        self,
        observations: Question,
        actions: Values,
        episode_starts: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
    ) -> MeanAnswers:
        """The members' weighted mean of what ``NeuroFlow.ask`` gives."""
        question = observations, actions, episode_starts, action_masks, acceleration.best_scan(True)
        return MeanAnswers([ask_trajectory(x, *question) for x in policies_to_ask(self.members)], self.weights)

    def save(self, path: files.Target) -> None:
        """Write the members and the options to one zip file."""
        options = dict(method=self.method, weights=self.weights.tolist(), seed=self._seed)
        with files.atomic_writer(path, ".zip") as file:
            archive.write(file, formats.ENSEMBLE, {"members": [m.as_saved() for m in self.members], "options": options})

    @classmethod
    def load(
        cls,
        paths: sources.Paths,
        vec_normalize: Sequence[sources.Statistics] | None = None,
        *,
        trusted: bool = False,
        **options: Any,
    ) -> Self:
        """From a saved ensemble, or from checkpoints, globs and zoo run folders.

        :param trusted: allow files that hold code, and so let them run anything
        :param options: as for the constructor
        """
        with private_randomness():
            found = sources.find_checkpoints(paths)
            if len(found) == 1 and sources.is_ensemble_file(found[0]):
                with files.reader(found[0], "zip", "an ensemble") as file:
                    saved = formats.read(file, formats.ENSEMBLE, trusted)
                    members, kept = list(map(member_from_saved, saved["members"])), saved["options"]
                return cls(members, **{name: kept[name] for name in ("method", "weights", "seed")} | options)
            statistics = _one_each("vec_normalize", vec_normalize, len(found))
            return cls([sources.load_member(*pair, trusted) for pair in zip(found, statistics, strict=True)], **options)
