"""Named tuples that can gain fields without changing how they unpack, as `os.stat_result` does."""

from collections.abc import Mapping
from typing import Any, Self, get_type_hints


class Extensible:
    """Goes before a NamedTuple among a class's bases.

    The NamedTuple holds the fields that unpack, index, compare and hash, and never changes once released.
    The class itself declares any later field, with a default for a value that was built or pickled without
    it. Such a field is read by name only.
    """

    @classmethod
    def _from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Takes each of the class's fields from `fields`, which may hold others too."""
        values = {name: fields[name] for name in get_type_hints(cls)}
        # Type checkers cannot see the NamedTuple from here.
        named_tuple: Any = cls
        result: Self = named_tuple(*(values.pop(name) for name in named_tuple._fields))
        vars(result).update(values)
        return result

    def _replace(self, /, **changes: Any) -> Self:
        fields = {name: getattr(self, name) for name in get_type_hints(type(self))}
        if unknown := changes.keys() - fields.keys():
            raise ValueError(f"Got unexpected field names: {sorted(unknown)}")
        return self._from_fields(fields | changes)

    __replace__ = _replace

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set `{name}`: a {type(self).__name__} is read-only")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"cannot delete `{name}`: a {type(self).__name__} is read-only")
