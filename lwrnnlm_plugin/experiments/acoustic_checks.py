"""Checking that an acoustic model and a token table belong together."""

from __future__ import annotations

from dataclasses import replace

from lwrnnlm_plugin.acoustic.model import AcousticModel, load_hub_tokens
from lwrnnlm_plugin.acoustic.transducer import Joiner
from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.text.symbol_table import SymbolTable


def validate_acoustic_model(
    model: AcousticModel | str | None, tokens: PathLike, encoding: str = "utf-8"
) -> AcousticModel | None:
    """Resolves a model's head, and refuses a ``tokens.txt`` that is not the model's."""
    if not model:
        return None
    model = (AcousticModel(model) if isinstance(model, str) else model).with_head()
    table = SymbolTable.from_file(tokens, encoding)
    if model.is_hugging_face:
        for blank_first in (True, False):
            expected = SymbolTable(load_hub_tokens(model.name, blank_first))
            if (table.blank_id, table.texts) == (expected.blank_id, expected.texts):
                return replace(model, blank_first=blank_first)
        raise create_file_error(
            tokens,
            None,
            f"these are not the tokens of {model.name}. Build the lang directory with "
            f"`lwrnnlm lang --acoustic-model {model.name}`.",
        )
    if model.head == "transducer" and (size := Joiner(model).vocab_size) != len(table):
        raise create_file_error(
            tokens,
            None,
            f"there are {len(table):,} tokens here, and {model.name} has {size:,}. "
            "Use the tokens.txt that it was trained with.",
        )
    return model
