"""The settings of calibration and of the decision rule. None of them changes the training."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from treadle._recipes.core.settings import setting

_THRESHOLD_KEYS = ("target_recall", "target_precision", "threshold")


def _number_as_text(value: object) -> object:
    """Accept `positive=1`, which YAML gives as a number."""
    return str(value) if isinstance(value, (int, float)) else value


class DecisionSettings(BaseModel):
    """The settings of a recipe with `Classifying`.

    Name it before the other base class, as in `class MySettings(DecisionSettings, Settings)`.
    """

    model_config = ConfigDict(defer_build=True)

    calibrate: bool = setting(True, "Calibrate the probabilities on the validation split.", "free")
    decision: Literal["balanced", "likeliest"] = setting(
        "balanced", "balanced also finds rare classes; likeliest predicts the most probable class.", "free"
    )
    positive: Annotated[str | None, BeforeValidator(_number_as_text)] = setting(
        None, "The class to be found, which thresholds and sensitivity are about.", "free"
    )
    target_recall: float | None = setting(
        None, "Choose the threshold that finds this share of the positives.", "free", gt=0, le=1
    )
    target_precision: float | None = setting(
        None, "Choose the threshold at which this share of the finds is right.", "free", gt=0, le=1
    )
    threshold: float | None = setting(None, "Predict the positive class from this probability on.", "free", gt=0, lt=1)

    @model_validator(mode="after")
    def _has_one_threshold(self) -> Self:
        given = [key for key in _THRESHOLD_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(
                f"{' and '.join(given)} each decide the threshold. Keep one, and drop the other, as in {given[0]}=none"
            )
        return self


def threshold_setting(settings: DecisionSettings) -> str | None:
    """Return the setting that decides the threshold, as in `target_recall=0.8`, or `None` if none is given."""
    return next((f"{key}={getattr(settings, key):g}" for key in _THRESHOLD_KEYS if getattr(settings, key)), None)


def has_target(settings: DecisionSettings) -> bool:
    """Return whether a threshold is to be chosen on the validation split."""
    return settings.target_recall is not None or settings.target_precision is not None
