"""The training loop, losses, optimizers, recipes and checkpoints."""
