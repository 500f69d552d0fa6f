"""The classifiers by name, their recipes, and the state and gradient step of any model."""

from .model import Model
from .networks import NETWORKS, ImageShape
from .recipe import OPTIMISERS, Recipe
from .state import State, abstract_state, gradient_step, initial_state

__all__ = [
    "NETWORKS",
    "OPTIMISERS",
    "ImageShape",
    "Model",
    "Recipe",
    "State",
    "abstract_state",
    "gradient_step",
    "initial_state",
]
