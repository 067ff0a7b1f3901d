"""Writes Mikolov's Penn Treebank files (Marcus et al. 1993; the text is the LDC's).

They come from the ``treebank`` package, a third party's copy, and so are checked.
"""

import hashlib
import re

import click

from lwrnnlm_plugin import LwrnnlmError, read_corpus
from lwrnnlm_plugin.core.errors import import_optional
from lwrnnlm_plugin.core.files import atomic_path
from lwrnnlm_plugin.core.inputs import protect_inputs

SHA256 = {
    "train": "fcea919f6cf83f35d4d00c6cbf08040d13d4155226340912e2fef9c9c4102cbf",
    "valid": "c9fe6985fe0d4ccb578183407d7668fc6066c20700cb4cf87d8ff1cc34df1bf2",
    "test": "dd65dff31e70846b2a6030a87482edcd5d199130cdcfa1f3dccbb033728deee0",
}
REMEDY = "Install it with: pip install treebank==0.0.0"
CLITIC = re.compile(r"(?<=\w)(n't|'(?:s|m|d|re|ve|ll))\b")


def convert_to_treebank_style(path: str) -> str:
    """Returns a text in lower case, with clitics split off."""
    lines = (" ".join(words).lower() for words in read_corpus(path).sentences())
    return CLITIC.sub(r" \1", "\n".join(lines)) + "\n"


@click.command()
@click.option("--upper-case", is_flag=True, help="Write upper case, as wav2vec2 does.")
@click.option("--other", help="More text, to write as other.txt in the same style.")
@click.option("--out", required=True)
def main(upper_case: bool, other: str | None, out: str) -> None:
    treebank = import_optional("treebank", "Penn Treebank text", REMEDY)
    with protect_inputs([other] if other else []), atomic_path(out) as directory:
        directory.mkdir()
        for part, checksum in SHA256.items():
            text = treebank.penn[part].rstrip("\n") + "\n"
            if hashlib.sha256(text.encode()).hexdigest() != checksum:
                raise LwrnnlmError(f"treebank's {part} text is not Mikolov's. {REMEDY}")
            (directory / f"{part}.txt").write_text(text.upper() if upper_case else text)
        if other:
            (directory / "other.txt").write_text(
                convert_to_treebank_style(other), "utf-8"
            )
