"""A file for each method. Each imports torch only when it trains, so that recipes work without it."""

from hearabouts.training.methods.base import Method
from hearabouts.training.methods.domain_adaptation import DomainAdaptation

__all__ = ["DomainAdaptation", "Method"]
