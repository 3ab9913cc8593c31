"""Carries Arrow's values whole, where Python's own types would round them."""

from itertools import groupby
from typing import Any, NamedTuple

from tiffin.formats.row_json import Carried


class ArrowPlace(NamedTuple):
    array: Any
    at: int


def exact_values(array: Any) -> list[Any]:
    """Returns an array's values. A time with nanoseconds becomes text, because Python's has only microseconds."""
    return (array.cast(_with_times_as_text(array.type)) if "time64[ns]" in str(array.type) else array).to_pylist()


def _with_times_as_text(kind: Any) -> Any:
    import pyarrow as pa

    if kind == pa.time64("ns"):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times_as_text(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_with_times_as_text(kind.key_type), _with_times_as_text(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_with_times_as_text(kind.value_type))
    return kind


def carried_array(cells: list[Any]) -> Any:
    """Returns the Arrow data that the cells of adjacent rows came from, or None if they did not come from Arrow."""
    import pyarrow as pa

    if not all(isinstance(cell, Carried) and isinstance(cell.form, ArrowPlace) for cell in cells):
        return None
    runs = (list(run) for _, run in groupby((cell.form for cell in cells), lambda place: id(place.array)))
    return pa.chunked_array([run[0].array.slice(run[0].at, len(run)) for run in runs])
