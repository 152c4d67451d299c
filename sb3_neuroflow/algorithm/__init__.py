"""The SB3 algorithm and the parts that it is put together from."""
