"""The policy and its networks: what they read, what they remember, and how they step."""
