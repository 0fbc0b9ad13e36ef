"""The controller: it compiles programs, runs them on chips, and is a backend to JAX."""
