"""Running the zoo's own scripts with NeuroFlow registered."""

import importlib
import runpy
import sys

from sb3_neuroflow import extras, zoo


def run(script: str, arguments: list[str]) -> None:
    argv, sys.argv = sys.argv, [f"neuroflow {script}", *(word for word in arguments if word != "--trusted")]
    try:
        if "plot" in script:
            extras.require("seaborn", "plots")
            getattr(importlib.import_module(f"rl_zoo3.plots.{script}"), script)()
            return
        zoo.register(trusted="--trusted" in arguments)
        if script == "record_video":
            extras.require("moviepy", "video")
            runpy.run_module("rl_zoo3.record_video", run_name="__main__")  # it has no function to call
        else:
            getattr(importlib.import_module(f"rl_zoo3.{script}"), script)()
    finally:
        sys.argv = argv
