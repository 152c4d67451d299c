"""The zoo's train script, with ``--algo neuroflow`` added."""

import sys

from sb3_neuroflow.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
