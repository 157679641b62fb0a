"""Scoring raw rows with a trained model."""
