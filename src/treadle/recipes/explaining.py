"""What the methods of an `Explainer` take and return."""

from treadle._recipes.core.explainer import Example, ExplainOptions, Importance, Predict, ScoredPart, margin_uncertainty

__all__ = ["Example", "ExplainOptions", "Importance", "Predict", "ScoredPart", "margin_uncertainty"]
