"""Settings that several image recipes share."""

from treadle._recipes.image.settings import (
    TableReading,
    group_setting,
    reader_setting,
    require_full_tables_for_group,
    tables_setting,
)

__all__ = ["TableReading", "group_setting", "reader_setting", "require_full_tables_for_group", "tables_setting"]
