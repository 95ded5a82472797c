"""What the methods of an `Explainer` take and return."""

from treadle._recipes.core.explainer import (
    Example,
    ExplainOptions,
    Importance,
    Predict,
    ScoredPart,
    class_uncertainty,
    classes_in_words,
    doubt_in_words,
)

__all__ = [
    "Example",
    "ExplainOptions",
    "Importance",
    "Predict",
    "ScoredPart",
    "class_uncertainty",
    "classes_in_words",
    "doubt_in_words",
]
