"""The messages and services that podsim's processes speak. Regenerate with `make proto`."""
