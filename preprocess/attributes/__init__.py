"""Readers of labels, and their transfer between input faces and patch faces."""
