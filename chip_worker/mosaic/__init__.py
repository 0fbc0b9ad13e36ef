"""Compiled Pallas kernels: the `pallas_call` op, and the ops that only its regions hold.

`signature` says what the call's attributes mean. Its regions differ from all others in two ways:
they read values from the blocks around them, and some values are refs, which name memory that
changes. So passes do not look into them.
"""
