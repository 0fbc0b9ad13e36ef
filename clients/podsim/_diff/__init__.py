"""Compares two reports: which programs and lines are the same, and what changed in them."""
