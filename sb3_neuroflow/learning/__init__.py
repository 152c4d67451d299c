"""Learning. ``rule.py`` says what is learned, and ``learner.py`` makes it happen."""
