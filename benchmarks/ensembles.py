"""Five seeds from the zoo suite against their ensemble, clean and with noisy observations."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import report, runs, suites
from sb3_neuroflow import Ensemble, zoo
from sb3_neuroflow.evaluation import score

EPISODES, NOISE = 50, 0.1  # the noise is a share of each entry's standard deviation in training


class Noisy(gym.ObservationWrapper):
    def __init__(self, env, spread):
        super().__init__(env)
        self.spread = spread

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng([seed, 1])
        return super().reset(seed=seed, options=options)

    def observation(self, observation):
        return (observation + self.spread * self.rng.standard_normal(observation.shape)).astype(np.float32)


def main():
    zoo.register()
    done = {(result["env"], result["noise"]) for result in runs.load("ensembles")}
    for env_id in suites.ENSEMBLE_TASKS:
        members = [run for run in suites.zoo() if (run.label, run.env) == ("NeuroFlow", env_id)]
        for noise in (noise for noise in (0, NOISE) if (env_id, noise) not in done):
            for run in members:
                if not run.checkpoint.is_file():
                    runs.execute(run.key, (runs.train, run))
            ensemble = Ensemble.load([run.checkpoint for run in members])
            spread = noise * ensemble.members[0].policy.normalizer.moments0[2].sqrt().numpy()
            env = make_vec_env(gym.spec(env_id).make, 25, wrapper_class=Noisy, wrapper_kwargs=dict(spread=spread))
            agents = [ensemble, *(Ensemble([member]) for member in ensemble.members)]
            means = [round(score(agent, env, EPISODES, runs.EVALUATION_SEED).mean, 2) for agent in agents]
            runs.append("ensembles", dict(env=env_id, noise=noise, ensemble=means[0], members=means[1:]))
    report.publish("ensembles")


if __name__ == "__main__":
    main()
