"""Random recording devices on mel energies, for NumPy arrays and torch tensors alike."""
