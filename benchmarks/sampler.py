"""Times the sparse Gibbs sampler beside one that weighs the whole vocabulary.

Both use the same chain and the same look-up code, on one core. The slow one is timed
on a slice of the text.
"""

import time

import click
import numpy as np

from lwrnnlm_plugin import LwSettings, read_corpus
from lwrnnlm_plugin.lm.latent.chain import GibbsChain


def microseconds_per_word(chain: GibbsChain, draws: int, positions: int) -> float:
    words = np.count_nonzero(chain.text.words[:positions] > 1)
    started = time.perf_counter()
    chain.resample_words(draws, positions)
    return 1e6 * (time.perf_counter() - started) / words


@click.command(help=__doc__)
@click.option("--text", help="Training text.  [default: Penn Treebank]")
@click.option("--order", default=3)
@click.option("--slice", "positions", default=10_000, help="Tokens for the slow one.")
def main(text: str | None, order: int, positions: int) -> None:
    if text is None:
        import treebank

        corpus = read_corpus(treebank.penn["train"].splitlines())
    else:
        corpus = read_corpus(text)
    settings = LwSettings()
    chain = GibbsChain(
        corpus, order, settings.alpha, settings.beta, np.random.default_rng(0)
    )
    for _ in range(2):
        chain.sweep(settings.draws)
    sparse = microseconds_per_word(chain, settings.draws, len(chain.text.words))
    dense = microseconds_per_word(chain, 0, positions)
    click.echo(f"{corpus.num_words:,} words, {len(corpus.vocab):,} in the vocabulary")
    for name, cost in ("sparse", sparse), ("whole vocabulary", dense):
        seconds = cost * corpus.num_words / 1e6
        click.echo(f"{name}: {cost:,.2f} microseconds a word, {seconds:,.1f} s a sweep")
    click.echo(f"ratio: {dense / sparse:,.0f}")


if __name__ == "__main__":
    main()
