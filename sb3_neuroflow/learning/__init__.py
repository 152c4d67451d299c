"""How the networks learn. Nothing here knows of Stable-Baselines3."""
