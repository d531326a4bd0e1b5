"""Recipes: front end + scaling + network + method + augmentation + schedule. No torch here."""
