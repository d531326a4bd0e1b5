"""Training and adaptation. `pipeline.py` has the steps from a manifest to a model, in order."""
