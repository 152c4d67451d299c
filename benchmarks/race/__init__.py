"""A race against the clock with other libraries, each of them tuned by the same search."""
