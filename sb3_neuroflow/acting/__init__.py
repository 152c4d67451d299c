"""Acting: collecting experience, controlling a plain loop, and asking a model what it thinks."""
