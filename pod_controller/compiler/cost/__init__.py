"""The cost model: what a lowered program would take on the real hardware. Nothing is measured."""
