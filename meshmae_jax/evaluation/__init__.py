"""Runs a model over a dataset's splits: metrics, the linear probe and PCA."""
