"""Mend pypaimon's reading of columns that were renamed in a table with data evolution."""

import copy
import functools
from typing import Any


def follow_renames(table: Any, splits: list[Any]) -> None:
    """Give the files of `splits` their columns' present names.

    A file lists the columns that it holds by the names that they had. pypaimon looks those up in
    the present schema, and so reads NULL, or another column's values.
    """
    present = {field.id: field.name for field in table.fields}

    @functools.cache
    def names_at(schema_id: int) -> dict[str, str]:
        fields = table.schema_manager.get_schema(schema_id).fields
        return {field.name: present.get(field.id, f"dropped {field.id}") for field in fields}

    for files in (split.files for split in splits):
        for number, file in enumerate(files):
            if file.write_cols and file.schema_id != table.table_schema.id:
                files[number] = mended = copy.copy(file)  # pypaimon may cache the original.
                mended.write_cols = [names_at(file.schema_id).get(n, n) for n in file.write_cols]
