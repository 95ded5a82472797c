"""One split for all recipes. Copies, near copies and groups stay on one side of it."""

from treadle._recipes.core.splitting.copies import copy_sets
from treadle._recipes.core.splitting.earlier import facts_of_earlier_run
from treadle._recipes.core.splitting.split import Item, Split, Terms, clusters_of, split_items

__all__ = ["Item", "Split", "Terms", "clusters_of", "copy_sets", "facts_of_earlier_run", "split_items"]
