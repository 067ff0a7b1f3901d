"""Small lexicons and models, and reference graphs from kaldilm and k2."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from lwrnnlm_plugin.cli.main import main
from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.lm.ngram.training import train_ngram

TOKENS = ["<pad>", "<unk>", "|", *"ABCDEGHOST"]
SENTENCES = ["THE CAT SAT", "THE DOG SAT", "A DOG SEES THE CAT", "A CAT SEES A BAT"]


def run(*arguments, fails=False):
    """Runs a command, and returns its output. An uncaught exception propagates."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output


def run_line(command, fails=False):
    return run(*command.split(), fails=fails)


def write_table(path, symbols):
    Path(path).write_text("".join(f"{x} {i}\n" for i, x in enumerate(symbols)), "utf-8")
    return path


def train_toy_model(order=3):
    return train_ngram(SENTENCES * 3, order)


def create_random_case(seed):
    """Returns a lexicon full of homophones and prefixes, and a model of its words."""
    rng = np.random.default_rng(seed)
    words = [f"W{i}" for i in range(14)]
    lexicon = [
        (word, tuple(rng.choice(list("abc"), rng.integers(1, 5)).tolist()))
        for word in [*words[:-1], "W0", "W1"]
    ]
    lexicon += [("W2", lexicon[3][1]), ("UNSEEN", ("c", "a"))]
    weights = 1 / np.arange(1, len(words) + 1)
    text = [
        " ".join(rng.choice(words, rng.integers(1, 6), p=weights / weights.sum()))
        for _ in range(60)
    ]
    return lexicon, train_ngram(text, 1 + seed % 4)


def create_ctc_log_probs(text, tokens=TOKENS, lead=12.0):
    """Returns CTC log probabilities whose best path is ``text``."""
    frames = [0]
    for character in "".join(f"{word}|" for word in text.split()):
        frames += [tokens.index(character)] * 2 + [0] * 3
    logits = lead * np.eye(len(tokens), dtype=np.float32)[frames]
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def run_kaldilm(arpa, lang_dir):
    options = [f"--read-symbol-table={lang_dir}/words.txt", "--disambig-symbol=#0"]
    command = [sys.executable, "-m", "kaldilm", *options, str(arpa)]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def load_fsa(path):
    import k2
    import torch

    return k2.Fsa.from_dict(torch.load(path, weights_only=False))


def compose_reference_lg(grammar_text, lang_dir):
    """Composes, determinizes and removes epsilons with k2."""
    import k2

    lang = Lang(lang_dir)
    lexicon = k2.arc_sort(load_fsa(Path(lang_dir) / "L_disambig.pt"))
    grammar = k2.arc_sort(k2.Fsa.from_openfst(grammar_text, acceptor=False))
    lg = k2.connect(k2.determinize(k2.connect(k2.compose(lexicon, grammar))))
    lg.labels = lg.labels * (lg.labels < len(lang.tokens))
    lg.aux_labels.values[lg.aux_labels.values >= lang.word_ids["#0"]] = 0
    lg = k2.connect(k2.remove_epsilon(lg))
    lg.aux_labels = lg.aux_labels.remove_values_eq(0)
    return k2.arc_sort(lg)


def compose_reference_hlg(lg, lang_dir):
    import k2

    topology = k2.ctc_topo(len(Lang(lang_dir).tokens) - 1)
    return k2.arc_sort(k2.connect(k2.compose(topology, lg, inner_labels="tokens")))


def decode_with_k2(fsa, log_probs):
    """Returns the score, words and path of an unpruned search, by k2 alone."""
    import k2
    import torch

    segments = torch.tensor([[0, 0, len(log_probs)]], dtype=torch.int32)
    dense = k2.DenseFsaVec(torch.from_numpy(log_probs)[None], segments)
    lattice = k2.intersect_dense(k2.create_fsa_vec([fsa]), dense, output_beam=1000)
    path = k2.shortest_path(lattice, use_double_scores=True)
    labels = path.aux_labels
    labels = labels if isinstance(labels, torch.Tensor) else labels.values
    return float(path.scores.sum()), labels[labels > 0].tolist(), path
