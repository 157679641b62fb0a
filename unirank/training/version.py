"""The declared version of the training semantics."""

TRAINING_VERSION = 1
"""Increment it when the same data, settings and seed give other losses, in code that models share.

Studies of different versions never share trials, so an increment makes unfinished studies start again. Prefer a new
setting with a `legacy` value, which keeps them resumable. A change to one model increments its `Model.version` instead.
tests/compatibility/test_reference_losses.py fails when losses change and no version does.
"""
