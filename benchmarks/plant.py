"""The tank, from the logs of a PI loop to a live controller. Errors are shares of the loop's on the same episodes."""

import gymnasium as gym
import numpy as np

from benchmarks import runs
from benchmarks.tank import PI, Tank, figures, play
from sb3_neuroflow import NeuroFlow

EPISODES, UPDATES, LIVE_STEPS = 40, 20_000, 30_000
CHANGE, WITHIN = 100, 50  # the step of the first change of set point, and the time allowed for an alarm after it


class Sluggish(PI):
    def __init__(self, seed):
        super().__init__(1.2, 0.02)
        self.rng = np.random.default_rng(seed)

    def act(self, obs):
        return np.float32(np.clip(super().act(obs) + self.rng.normal(0, 3), 0, 100))


class _Recorded(gym.Wrapper):
    """Seeds each episode, so that the loop can play it too."""

    def __init__(self, first_seed):
        super().__init__(Tank())
        self.first_seed, self.errors = first_seed, []

    def reset(self, **_):
        self.errors.append(0.0)
        return self.env.reset(seed=self.first_seed + len(self.errors) - 1)

    def step(self, action):
        outcome = self.env.step(action)
        self.errors[-1] -= outcome[1]
        return outcome


def _side_by_side(controller, count, interfere):
    """Yields the tanks after each of 300 steps. ``interfere(tank, step, reading, last)`` gives what is read."""
    tanks = [Tank() for _ in range(count)]
    seen = np.array([tank.reset(seed=20_000 + i)[0] for i, tank in enumerate(tanks)])
    controller.reset()
    for step in range(300):
        steps = zip(tanks, controller.act(seen), seen, strict=True)
        seen = np.array([interfere(tank, step, tank.step(action)[0], last) for tank, action, last in steps])
        yield tanks


def _hold(tank, step, reading, last):
    tank.t = 0  # so that the set point never changes
    return reading


def _stick(tank, step, reading, last):
    return reading if step < CHANGE - 1 else np.float32([last[0], reading[1]])


def _weaken(tank, step, reading, last):
    tank.gain /= 2 if step == CHANGE - 1 else 1
    return reading


def _offsets(controller):
    errors = [[x.temperature - x.target for x in tanks] for tanks in _side_by_side(controller, 30, _hold)]
    offsets = np.abs(np.mean(errors[-20:], 0))
    return dict(offset=np.median(offsets), worst_offset=offsets.max())


def _alarms(controller):
    def raised(interfere, steps):
        surprises = np.array([controller.surprise for _ in _side_by_side(controller, 100, interfere)])
        return (surprises[steps] > controller.SURPRISING).any(0).mean()

    soon = slice(CHANGE, CHANGE + WITHIN)
    return dict(
        false_alarms=raised(lambda tank, step, reading, last: reading, slice(None)),
        stuck_sensor=raised(_stick, soon),
        weak_heater=raised(_weaken, soon),
    )


def _from_logs(loop, seed):
    model = NeuroFlow("MlpPolicy", _Recorded(30_000 + 1000 * seed), smoothness=1, seed=seed)
    model.add_episodes([play(Tank(), loop, 100 * seed + i) for i in range(EPISODES)])
    return model.learn_offline(UPDATES, log_interval=None)


def _against(model, loop):
    return np.divide(figures(Tank(), model.controller()), figures(Tank(), loop))


def measure(seed):
    result = dict(sluggish=_against(_from_logs(Sluggish(seed), seed), Sluggish(seed))[0])
    model = _from_logs(PI(), seed)
    result |= dict(offline=_against(model, PI())[0], offline_offset=_offsets(model.controller())["offset"])
    result |= _alarms(model.controller())
    model.save(runs.MODELS / "plant" / f"seed_{seed}.zip")
    model.learn(LIVE_STEPS, reset_num_timesteps=False, log_interval=None)
    errors, first = (model.get_env().get_attr(name)[0] for name in ("errors", "first_seed"))
    result["worst_episode"] = max(x / figures(Tank(), PI(), [first + i])[0] for i, x in enumerate(errors[:-1]))
    result |= dict(zip(("live", "movement"), _against(model, PI()), strict=True)) | _offsets(model.controller())
    return {name: round(float(value), 3) for name, value in result.items()}


def calls():
    return {("", "Tank", seed): (measure, seed) for seed in range(3)}


def picture():
    """The loop beside the controller that was learned from its logs."""
    from matplotlib.figure import Figure

    figure = Figure((9, 4.6), layout="constrained")
    temperature, heater = figure.subplots(2, 1, sharex=True, height_ratios=[3, 2])
    learned = NeuroFlow.load(runs.MODELS / "plant" / "seed_0.zip").controller()
    for label, controller, style in (
        ("the PI loop", PI(), dict(linewidth=4, alpha=0.35)),
        ("learned from its logs", learned, {}),
    ):
        episode = play(Tank(), controller, 9000)
        temperature.plot(episode["observations"][:, 0], label=label, **style)
        heater.plot(episode["actions"], **style)
    temperature.plot(episode["observations"][:, 1], "--", color="gray", linewidth=1, label="set point")
    temperature.set_ylabel("temperature, °C")
    heater.set(xlabel="step", ylabel="heater, %")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
