"""The file formats of symbol tables: id tables, token lists and ``vocab.json``."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike, read_lines
from lwrnnlm_plugin.core.symbols import MAX_VOCABULARY

# ESPnet's name for the space, which a file of whitespace-separated fields can hold.
SPACE_TOKEN = "<space>"
_MAX_ID = 2 * MAX_VOCABULARY

# A line number if there is one, a symbol and its id.
_Entry = tuple[int | None, str, int]


def _parse_id_table(path: PathLike, lines: list[tuple[int, str]]) -> Iterator[_Entry]:
    for line_number, line in lines:
        *symbols, digits = line.split()
        is_valid = len(symbols) < 2 and len(digits) < 10 and digits.isdecimal()
        if not is_valid or int(digits) > _MAX_ID:
            raise create_file_error(
                path,
                line_number,
                f"expected a symbol and an id from 0 to {_MAX_ID:,}, but found "
                f"{line[:60]!r}. Give a table such as tokens.txt or words.txt.",
            )
        # NeMo's character tables have a literal space as a symbol.
        yield line_number, symbols[0] if symbols else SPACE_TOKEN, int(digits)


def _read_json(path: PathLike, encoding: str) -> Any:
    text = "\n".join(line for _, line in read_lines(path, encoding, keep_blank=True))
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise create_file_error(
            path, error.lineno, f"invalid JSON ({error.msg}). Copy the file again."
        ) from None


def _is_id_mapping(value: Any) -> bool:
    return isinstance(value, dict) and all(
        type(token_id) is int and 0 <= token_id <= _MAX_ID
        for token_id in value.values()
    )


def _read_added_tokens(directory: Path, encoding: str) -> dict[str, int]:
    """Returns the tokens that a Hugging Face model outputs beyond its vocab.json."""
    paths = directory / "added_tokens.json", directory / "config.json"
    if not all(path.is_file() for path in paths):
        return {}
    added, config = (_read_json(path, encoding) for path in paths)
    size = config.get("vocab_size") if isinstance(config, dict) else None
    if not _is_id_mapping(added) or not isinstance(size, int):
        return {}
    return {token: token_id for token, token_id in added.items() if token_id < size}


def _parse_vocabulary(path: PathLike, encoding: str) -> Iterator[_Entry]:
    ids = _read_json(path, encoding)
    # A model with adapters has one table for each language.
    if isinstance(ids, dict) and len(ids) == 1 and not _is_id_mapping(ids):
        (ids,) = ids.values()
    if not _is_id_mapping(ids):
        raise create_file_error(
            path,
            None,
            f"expected one JSON object that maps tokens to ids from 0 to {_MAX_ID:,}. "
            "Give a CTC model's vocab.json, with the table of one language.",
        )
    for token, token_id in (
        _read_added_tokens(Path(path).parent, encoding) | ids
    ).items():
        if token == " " and "|" not in ids:
            token = SPACE_TOKEN
        elif token.split() != [token]:
            token = f"<unused{token_id}>"
        yield None, token, token_id


def _sort_by_id(path: PathLike, entries: Iterable[_Entry]) -> list[str]:
    symbols: dict[int, str] = {}
    seen: set[str] = set()
    for line_number, symbol, symbol_id in entries:
        if symbol in seen or symbol_id in symbols:
            raise create_file_error(
                path,
                line_number,
                f"'{symbol} {symbol_id}' repeats a symbol or an id. List each once.",
            )
        symbols[symbol_id] = symbol
        seen.add(symbol)
    if len(symbols) < 2:
        raise create_file_error(path, None, "this table is empty. Check the path.")
    return [symbols.get(i, "") for i in range(max(symbols) + 1)]


def read_symbol_file(path: PathLike, encoding: str = "utf-8") -> tuple[list[str], bool]:
    """Reads ``symbol id`` lines, one symbol per line, or a ``*.json`` object.

    Returns:
        The symbol of each id, with ``""`` for an unused id, and whether the file
        states the ids.
    """
    if ".json" in map(str.lower, Path(path).suffixes[-2:]):
        return _sort_by_id(path, _parse_vocabulary(path, encoding)), True
    lines = list(read_lines(path, encoding))
    if any(len(line.split()) > 1 for _, line in lines):
        return _sort_by_id(path, _parse_id_table(path, lines)), True
    entries = ((number, line, i) for i, (number, line) in enumerate(lines))
    return _sort_by_id(path, entries), False
