"""Computing mel energies from samples, with one implementation for training and prediction."""
