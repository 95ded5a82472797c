"""The settings that say how a table holds each image's labels."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from treadle.recipes import setting

Separator = Literal["auto", "semicolon", "bar", "comma", "line", "space", "plus", "slash", "none"]


class LabelSettings(BaseModel):
    """The settings for several labels per image. By default the table tells."""

    model_config = ConfigDict(defer_build=True)

    multilabel: bool | None = setting(
        None, "Whether an image may have several labels, or none; by default as the table suggests.", "fixed"
    )
    label_separator: Separator = setting("auto", "What stands between the labels in one cell.", "fixed")
    label_columns: tuple[str, ...] | None = setting(
        None, "The table's columns of labels, such as a column of 0 and 1 for each.", "fixed"
    )

    @model_validator(mode="after")
    def _check_separator(self) -> Self:
        if self.multilabel is False and self.label_separator not in ("auto", "none"):
            raise ValueError("multilabel=false keeps each cell whole, so it does not go with label_separator")
        return self
