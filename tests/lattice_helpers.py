"""Small random lattices, and brute-force reference scores."""

from functools import cache
from itertools import pairwise

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.fst.fsa import Fsa, pack_arcs
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice, write_lattices
from lwrnnlm_plugin.lm.latent.lw_training import train_lw
from lwrnnlm_plugin.lm.latent.settings import LwSettings
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.text.reading import read_corpus
from lwrnnlm_plugin.text.units import Units
from lwrnnlm_plugin.text.word_fragments import join_spelled

WORDS = ["<eps>", "A", "B", "AB", "BA", "ABBA"]
SPELLED = ["<eps>", "A", "AB", "<unk>", "<+A>", "<+B>", "<+>"]
CHARS = ["<blk>", "|", "A", "B"]
PIECES = ["<blk>", "▁A", "▁B", "A", "B", "▁", "▁AB"]
TABLES = {"words": WORDS, "spelled": SPELLED, "chars": CHARS, "pieces": PIECES}


def lattice_of(arcs):
    """Takes (source, target, output labels, score, LM score), sorted by source."""
    final = max((arc[1] for arc in arcs), default=0)
    columns = [[arc[i] for arc in arcs] for i in range(5)]
    tokens = [
        -1 if target == final else 1 + i % 3 for i, target in enumerate(columns[1])
    ]
    graph = Fsa(
        pack_arcs(columns[0], columns[1], tokens, columns[3]),
        Ragged.from_rows(columns[2]),
    )
    return Lattice(graph, np.array(columns[4], np.float32), np.arange(final))


def random_lattice(rng, table, states=8, tied=False, max_labels=2):
    """Has epsilons, arcs with several labels, competing alignments and dead ends."""
    arcs = []
    for source in range(states - 1):
        for _ in range(rng.integers(1 if source < 2 else 0, 4) + (source % 2 == 0)):
            target = min(source + rng.integers(1, 3), states - 1)
            size = min(rng.choice([0, 1, 1, 1, 2]), max_labels)
            labels = rng.integers(1, len(table), size).tolist()
            if table is SPELLED:
                labels = [[], [1], [2], [3, 4], [3, 4, 5], [3, 5, 6], [3]][
                    rng.integers(7)
                ]
            lm, acoustic = -rng.integers(2, size=2) if tied else -2 * rng.random(2)
            arcs.append((source, target, labels, lm + acoustic, lm))
    arcs.append((states - 2, states - 1, [], -1.0, -1.0))
    return lattice_of(arcs)


def sausage(slot_count, rng, table=WORDS):
    """Returns a confusion network with every word of the table in each slot."""
    arcs = [
        (slot, slot + 1, [word], -rng.random(), 0.0)
        for slot in range(slot_count)
        for word in range(1, len(table))
    ]
    return lattice_of([*arcs, (slot_count, slot_count + 1, [], 0.0, 0.0)])


def text_of(labels, table):
    symbols = [table[label] for label in labels if label > 0]
    if table is CHARS or table is PIECES:
        return " ".join("".join(symbols).replace("|", " ").replace("▁", " ").split())
    return " ".join(join_spelled(symbols))


def all_paths(lattice):
    """Yields each path's arcs and output labels, its score and its LM score."""
    arcs, (splits, values) = lattice.graph.arcs, lattice.graph.aux_labels
    scores = lattice.graph.scores.astype(float)

    def extend_path(state, path):
        for arc in np.flatnonzero(arcs[:, 0] == state).tolist():
            if arcs[arc, 2] == -1:
                yield [*path, arc]
            else:
                yield from extend_path(arcs[arc, 1], [*path, arc])

    for path in extend_path(0, []):
        labels = [x for arc in path for x in values[splits[arc] : splits[arc + 1]]]
        yield path, labels, scores[path].sum(), float(lattice.lm_scores[path].sum())


def brute_force(lattice, table):
    """Returns each text's best (score, LM score), the best text first."""
    best = {}
    for _, labels, score, lm in sorted(all_paths(lattice), key=lambda x: -x[2]):
        best.setdefault(text_of(labels, table), (score, lm))
    return best


def store(directory, lattices, table, refs=None, frame_shift=0.02):
    """Writes a set's directory as `lwrnnlm decode` does, two utterances a batch."""
    ids = list(lattices)
    with write_lattices(directory, table, 1.0, 0.0, frame_shift=frame_shift) as add:
        for i in range(0, len(ids), 2):
            add(ids[i : i + 2], [lattices[key] for key in ids[i : i + 2]])
    if refs:
        (directory / "ref.txt").write_text(
            "".join(f"{k} {v}\n" for k, v in refs.items())
        )
    return directory


def texts_of(paths, table):
    """Reads an FsaVec of linear paths through the shapes that icefall relies on."""
    shape, labels = paths.arcs.shape().remove_axis(1), paths.aux_labels
    splits = shape.row_splits(1).tolist()
    rows = [x if isinstance(x, list) else [x] for x in labels.tolist()]
    assert len(rows) == splits[-1]
    assert (paths.arcs.values()[:, 1] == paths.arcs.values()[:, 0] + 1).all()
    return [
        text_of([x for row in rows[begin:end] for x in row], table)
        for begin, end in pairwise(splits)
    ]


def sentences(count, seed=0, words=("A", "B", "AB", "BA")):
    """Returns text in which each word tends to follow from the two before it."""
    rng, lines = np.random.default_rng(seed), []
    for _ in range(count):
        ids = rng.integers(len(words), size=2).tolist()
        for _ in range(rng.integers(5)):
            ids.append((ids[-1] + ids[-2] + (rng.random() < 0.1)) % len(words))
        lines.append(" ".join(words[i] for i in ids))
    return lines


@cache
def ngram(order=3, unit="word", seed=0):
    """Returns an n-gram whose vocabulary is WORDS without ABBA."""
    units = Units(unit, "|" if unit == "char" else "")
    return train_ngram(read_corpus(sentences(300, seed), units=units), order)


@cache
def latent(unit="word"):
    units = Units(unit, "|" if unit == "char" else "")
    corpus = read_corpus(sentences(300), units=units)
    return train_lw(corpus, LwSettings(instances=2, sweeps=2), workers=1)


class WholeHistory(LanguageModel):
    """A random model in which every earlier word matters. It records batch sizes."""

    def __init__(self, vocab):
        self.vocab, self.batches = vocab, []
        logits = np.random.default_rng(0).normal(size=(1009, len(vocab)))
        logits[:, 0] = -np.inf
        self.table = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def start(self):
        return (np.ones(1, np.int64),)

    def log_probs(self, state, rows, words):
        return self.table[state[0][rows], words]

    def advance(self, state, rows, words):
        self.batches.append(len(rows))
        return ((state[0][rows] * 31 + words) % len(self.table),)

    draw = to_record = None


def new_score(text, score, lm, models, weights, scale=1.0):
    """Scores one text by the formula of the weights, sentence by sentence."""
    total = score + (weights.first_pass_lm_scale - 1) * lm
    total -= weights.word_penalty * len(text.split())
    for term in weights.terms:
        corpora = [models[i].vocab.encode([text]) for i in term.members]
        mixed = sum(
            weight * np.exp(models[i].token_scores(corpus).astype(float))
            for i, weight, corpus in zip(
                term.members, term.mixture, corpora, strict=True
            )
        )
        oov_count = np.count_nonzero(~corpora[0].known)
        total += scale * (
            term.scale * np.log(mixed).sum() - term.oov_penalty * oov_count
        )
    return total
