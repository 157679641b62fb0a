"""Experiment tracking. No other package imports MLflow."""
