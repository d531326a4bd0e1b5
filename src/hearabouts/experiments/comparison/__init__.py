"""Recipes by folds by seeds, to one table."""
