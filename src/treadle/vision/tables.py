"""Tables that list images, and those that lie beside images which are listed in another way."""

from treadle._recipes.image.image_table import ImageTable
from treadle._recipes.image.side_table_search import find_side_tables, tables_near, with_side_tables
from treadle._recipes.image.side_tables import SideTable

__all__ = ["ImageTable", "SideTable", "find_side_tables", "tables_near", "with_side_tables"]
