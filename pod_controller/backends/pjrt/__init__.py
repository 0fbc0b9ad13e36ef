"""The pod as a PJRT device, for torch_xla and for JAX with one process on each host."""
