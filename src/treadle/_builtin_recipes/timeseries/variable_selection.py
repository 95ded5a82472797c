"""Which columns, and which names in a long table, are read as variables."""

from collections.abc import Sequence

from treadle.errors import SettingError, did_you_mean
from treadle.recipes.tables import column_key

from .facts import TimeseriesFacts
from .identifiers import has_personal_heading
from .settings import TimeseriesSettings
from .subject_columns import ID_HEADINGS
from .table import names_individual
from .variable_keys import VariableKeys


class VariableSelection:
    """Decides by the run's variables, or for a new run by `inputs`, `exclude` and the headings."""

    def __init__(self, settings: TimeseriesSettings, facts: TimeseriesFacts, keys: VariableKeys) -> None:
        self._settings = settings
        self._key = keys
        self._stored_keys = set(facts.get("variables", ()))
        self._input_keys = set(map(keys, settings.named_inputs()))
        self._seen_names: dict[str, str] = {}  # of all that could be variables, by key
        self.unused_columns: list[str] = []
        """Those that are variables only if `inputs` names them."""
        self.identifiers: list[str] = []
        """The names that tell who a subject is."""

    def add_name(self, name: str) -> None:
        """Note a name that the settings may refer to."""
        self._seen_names[self._key(name)] = name

    def accept(self, name: str, *, only_if_named: bool = False) -> bool:
        """Return whether to read `name` as a variable. One that is unused or identifies subjects is listed as such."""
        self.add_name(name)
        key = self._key(name)
        if only_if_named and key not in self._input_keys:
            self.unused_columns.append(name)
            return False
        if key in map(self._key, self._settings.exclude):
            return False
        if self._stored_keys:
            return key in self._stored_keys
        if key in self._input_keys or self._settings.has_only_named_inputs():
            return key in self._input_keys
        is_id = column_key(name) in ID_HEADINGS
        is_category = key in map(self._key, self._settings.categorical)
        if has_personal_heading(name) or (names_individual(name) and not is_id and not is_category):
            self.identifiers.append(name)
            return False
        return not is_id

    def check_named_variables(self, labels: Sequence[str]) -> None:
        """Raise a `SettingError` if a setting names a variable that no table has."""
        settings = self._settings
        label_keys = set(map(self._key, labels))
        names_by_setting = {
            "inputs": [name for name in settings.named_inputs() if name != "time"],
            "exclude": settings.exclude,
            "categorical": settings.categorical,
            "units": [name for name in settings.named_units() if self._key(name) not in label_keys],
        }
        for setting, names in names_by_setting.items():
            for name in names:
                if self._key(name) not in self._seen_names:
                    suggestion = did_you_mean(name, self._seen_names.values())
                    raise SettingError(f"{setting} names {name!r}, which is no variable.{suggestion}")
