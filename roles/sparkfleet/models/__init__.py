"""What a model needs of a launch: little by default, and more where its family is known."""

from sparkfleet.models.description import assumed, describe
from sparkfleet.models.model import Family, Model, SmallModel

__all__ = ["Family", "Model", "SmallModel", "assumed", "describe"]
