"""Write one small file of each kind in the present format, for later releases to open."""

from pathlib import Path

import numpy as np

from sb3_neuroflow import Ensemble, files
from tests.helpers import VECTOR, Noise, observations, small, stir

if __name__ == "__main__":
    folder = Path(__file__).parent / str(files.FORMAT_VERSION)
    folder.mkdir()
    model, obs = stir(small(Noise(), policy_kwargs=dict(net_arch=[4])).learn(40)), observations(VECTOR, 4)
    model.save(folder / "model")
    model.save_replay_buffer(folder / "buffer")
    model.policy.save(folder / "policy.pth")
    Ensemble([model]).save(folder / "ensemble")
    np.savez(
        folder / "expected",
        obs=obs,
        actions=model.predict(obs, deterministic=True)[0],
        states=model.replay_buffer.states,
    )
