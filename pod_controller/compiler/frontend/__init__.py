"""From StableHLO to a per-device program, with the help of XLA. The only user of JAX here."""
