"""The zoo's train script, with ``--algo neuroflow`` added."""

from rl_zoo3.train import train

import sb3_neuroflow.zoo

if __name__ == "__main__":
    sb3_neuroflow.zoo.register()
    train()
