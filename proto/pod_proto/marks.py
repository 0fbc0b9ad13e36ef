"""What the client writes into programs for the controller, beyond what JAX does."""

# An attribute of a module whose function is JAX's own, as each eager op's is.
EAGER = "podsim.is_eager"

# An attribute of a module: the flags for the TPU's compiler, as a JSON object of strings.
FLAGS = "podsim.flags"

# A custom call in place of a constant whose values an estimate lacks. It holds the array's number.
UNKNOWN_CONSTANT = "podsim_unknown_constant"

# The program that asks whether an estimate knows an array. It is none of the script's.
PROBE = "podsim_is_known"

# An estimate knows no larger array.
MOST_KNOWN_BYTES = 1 << 20
