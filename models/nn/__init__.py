"""PyTorch building blocks that resolVI and REMAP share: devices, arrays, layers, optimizers and checkpoints."""
