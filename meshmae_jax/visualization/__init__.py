"""Renderings of meshes, and plots."""
