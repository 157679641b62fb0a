"""Persistence of a study: its journal, MLflow records, checkpoints and weights."""
