"""How text is split into the tokens that a model predicts."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_choice, create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.text.symbol_table import WORD_START_MARK, join_tokens

KINDS = ("word", "char", "piece")
_CHARACTER = re.compile(r"</?s>|<unk>|<UNK>|\S")


@lru_cache(maxsize=4)
def _load_processor(model: bytes) -> Any:
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_proto=model)


@dataclass(frozen=True)
class Units:
    """Words, characters or sentencepiece pieces.

    Attributes:
        kind: ``"word"``, ``"char"`` or ``"piece"``.
        boundary: For characters, the token that follows every word. With none,
            spaces are dropped, as suits Japanese and Chinese.
        piece_model: For pieces, the content of the sentencepiece model.
    """

    kind: str = "word"
    boundary: str = ""
    piece_model: bytes = field(default=b"", repr=False)

    def __post_init__(self) -> None:
        check_choice("`kind`", self.kind, KINDS)
        if (self.kind == "piece") != bool(self.piece_model):
            raise LwrnnlmError(
                f"The unit is {self.kind!r}, but a sentencepiece model (`bpe_model`) "
                "is required for pieces, and valid only for them."
            )
        if self.boundary and (self.kind != "char" or " " in self.boundary):
            raise LwrnnlmError(
                f"`word_boundary` is {self.boundary!r} and the unit is {self.kind!r}, "
                'but a boundary is one token, with `unit="char"`.'
            )

    @classmethod
    def from_bpe_model(cls, path: PathLike) -> Units:
        """Reads a sentencepiece model, such as icefall's ``bpe.model``.

        Args:
            path: The model file.
        """
        try:
            units = cls("piece", piece_model=Path(path).read_bytes())
            _load_processor(units.piece_model)
        except (OSError, RuntimeError, LwrnnlmError):
            raise create_file_error(
                path, None, "this is not a sentencepiece model. Give a bpe.model file."
            ) from None
        return units

    def pieces(self) -> list[str]:
        """Returns all of the sentencepiece model's pieces, in its order."""
        processor = _load_processor(self.piece_model)
        return processor.id_to_piece(list(range(processor.get_piece_size())))

    def split(self, lines: list[str]) -> list[list[str]]:
        """Returns the tokens of each line."""
        if self.kind == "word":
            return [line.split() for line in lines]
        if self.kind == "piece":
            normalized = [" ".join(line.split()) for line in lines]
            return _load_processor(self.piece_model).encode(normalized, out_type=str)
        end = [self.boundary] if self.boundary else []
        return [
            [token for word in line.split() for token in _CHARACTER.findall(word) + end]
            for line in lines
        ]

    def join(self, tokens: list[str]) -> str:
        """Returns the text that ``tokens`` encode."""
        if self.kind == "word":
            return " ".join(tokens)
        boundary = WORD_START_MARK if self.kind == "piece" else self.boundary
        return join_tokens(tokens, boundary)
