"""The running pod: its chips, the arrays on them, and the runs under way."""
