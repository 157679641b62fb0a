"""The optimizer step, the training loop, checkpoints and evaluation."""
