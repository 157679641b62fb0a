"""Scaling laws: curve fitting, model selection, confidence intervals and budget planning."""
