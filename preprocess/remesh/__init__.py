"""Remeshing to subdivision connectivity."""
