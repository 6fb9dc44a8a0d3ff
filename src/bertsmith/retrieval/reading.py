"""Read the data of an embedding model or a reranker, whether it is a BEIR folder or a table."""

from pathlib import Path

from bertsmith.data.formats.files import disk_path
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.options import DataOptions
from bertsmith.retrieval.beir import is_beir, read_beir
from bertsmith.retrieval.collection import SearchData
from bertsmith.retrieval.tables import read_table


def read_search_data(path: str | Path, options: DataOptions, *, training: bool = False) -> SearchData:
    """Read a BEIR folder, one of its qrels files, or a table. In `training`, a folder means its train split."""
    if not is_beir(disk_path(path)):
        return read_table(path, options)
    if as_list(options.text) or options.label is not None or options.layout:
        raise InputError(
            f"{path} is read as BEIR data, whose columns are fixed. Leave out --text, --label and --layout."
        )
    return read_beir(Path(path), options.encoding, training=training)
