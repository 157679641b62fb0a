"""Hyperparameter search: proposing settings and stopping weak trials."""
