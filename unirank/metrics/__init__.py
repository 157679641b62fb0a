"""Evaluation metrics, exact across workers."""
