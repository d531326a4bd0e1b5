"""The experiments of the two papers, with their figures and a verdict on each claim."""
