"""The labels with which a graph spells out a word that its vocabulary lacks.

Such a word is ``<unk>`` followed by one fragment, ``<+TEXT>``, for each token.
Fragments do not count as words, for a language model or for the word penalty. They
mark word boundaries, because graphs in OpenFst's formats omit the ``<unk>``: ``<+>``
ends a word, and ``<+▁TEXT>`` starts one.
"""

from collections.abc import Iterable

from lwrnnlm_plugin.text.symbol_table import (
    WORD_START_MARK,
    escape_bytes,
    merge_bytes,
    unescape_bytes,
)

UNKNOWN_WORDS = ("<unk>", "<UNK>")


def make_fragment(text: str) -> str:
    """Returns the label that spells a token's text, which may be empty."""
    return f"<+{escape_bytes(text).replace(' ', WORD_START_MARK)}>"


def get_fragment_text(symbol: str) -> str:
    """Inverts :func:`make_fragment`."""
    return unescape_bytes(symbol[2:-1]).replace(WORD_START_MARK, " ")


def is_fragment(symbol: str) -> bool:
    """Returns whether a symbol is a fragment of a spelled-out word."""
    return symbol.startswith("<+") and symbol.endswith(">")


def join_spelled(symbols: Iterable[str]) -> list[str]:
    """Returns the words of a path: ``A <unk> <+B> <+C> <+>`` gives ``A BC``.

    An ``<unk>`` that spells nothing stays ``<unk>``.

    Args:
        symbols: The symbols of the path's output labels, without epsilons.
    """
    words: list[str] = []
    is_in_word = False
    for symbol in symbols:
        if not is_fragment(symbol):
            words.append(symbol)
            is_in_word = False
            continue
        for index, text in enumerate(get_fragment_text(symbol).split(" ")):
            if not text:
                is_in_word = False
                continue
            if is_in_word and not index:
                words[-1] += text
            elif words and words[-1] in UNKNOWN_WORDS:
                words[-1] = text
            else:
                words.append(text)
            is_in_word = True
    return list(map(merge_bytes, words))
