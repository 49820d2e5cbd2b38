"""Trained models, applied to new meshes."""
