"""One emulated TPU chip, in NumPy. Nothing here imports JAX."""
