"""Files: written atomically, and read without running anything that they hold.

``formats`` is the way in. It writes format 2 (``archive``, ``values``), and hands format 1 and other algorithms' files
to ``pickled`` (``pickles``). ``names`` decides which classes a file may name.
"""
