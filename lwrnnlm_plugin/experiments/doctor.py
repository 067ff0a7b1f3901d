"""A self-test of an installation: a tiny recognition task with a known answer."""

import platform
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lwrnnlm_plugin import __version__
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.experiments.first_pass import decode
from lwrnnlm_plugin.experiments.lattice_sets import rescore_lattices
from lwrnnlm_plugin.fst.fsa import import_k2
from lwrnnlm_plugin.graphs.compiling import compile_graph
from lwrnnlm_plugin.graphs.lang_building import build_lang
from lwrnnlm_plugin.hypotheses.hypothesis import Hypothesis
from lwrnnlm_plugin.hypotheses.nbest import NBestLists
from lwrnnlm_plugin.integrations.icefall import Rescorer
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.rescoring.nbest import rescore_nbest
from lwrnnlm_plugin.scoring.weights import Term, Weights
from lwrnnlm_plugin.text.transcripts import read_table

_TOKENS = ["<blk>", "|", *"ABCEHLSTW"]
_TEXT = ["THE CAT SAT", "A BAT ATE"] * 10
# The lexicon corrects SLT, and only the 3-gram's context corrects BAT.
_GREEDY_TEXT, _FIRST_PASS_TEXT, _REFERENCE = "THE BAT SLT", "THE BAT SAT", "THE CAT SAT"


class Finding(NamedTuple):
    """The outcome of a step (``"ok"``, ``"skipped"`` or ``"failed"``) and its cause."""

    step: str
    outcome: str
    detail: str = ""


def get_versions() -> dict[str, str]:
    """Returns the dependencies' versions without importing them, as that may fail."""
    versions = {"lwrnnlm_plugin": __version__, "Python": platform.python_version()}
    for name in ("torch", "k2", "numpy", "numba", "lhotse", "onnxruntime"):
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            versions[name] = "unknown" if find_spec(name) else "not installed"
    return versions | {"interpreter": sys.executable}


def _create_log_probs() -> np.ndarray:
    def create_logits(text: str) -> np.ndarray:
        letters = text.replace(" ", "|") + "|"
        frames = [label for letter in letters for label in (_TOKENS.index(letter), 0)]
        return 12 * np.eye(len(_TOKENS), dtype=np.float32)[frames]

    logits = np.maximum(create_logits(_GREEDY_TEXT), create_logits(_REFERENCE) - 0.5)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _check_equal(actual: object, expected: object) -> None:
    if actual != expected:
        raise LwrnnlmError(f"The result is {actual!r}, and should be {expected!r}.")


class _SelfTest:
    def __init__(self, directory: Path) -> None:
        self.directory, self.out_dir = directory, directory / "out"
        self.lm, self.graph = directory / "3gram.arpa", directory / "HLG.pt"
        self.weights = Weights(("3gram",), (Term((0,), (1.0,), 1.0),))

    def train_lm(self) -> None:
        train_ngram(_TEXT, 3).save(self.lm)

    def rescore_list(self) -> None:
        scores = {_FIRST_PASS_TEXT: -1.0, _REFERENCE: -1.5}
        hypotheses = [Hypothesis(text, score) for text, score in scores.items()]
        lists = NBestLists.from_hypotheses({"u": hypotheses})
        rescored = rescore_nbest(lists, [self.lm], self.weights)
        _check_equal(rescored.hyps, {"u": _REFERENCE})

    def compile_hlg(self) -> None:
        model = train_ngram(_TEXT, 1)
        self.lang = build_lang(
            self.directory / "lang", model.vocab.words, _TOKENS, open_vocabulary=False
        )
        compile_graph(model, self.lang.directory, self.graph)

    def decode_speech(self) -> None:
        import_k2("Decoding with a graph")
        (speech := self.directory / "speech").mkdir()
        np.savez(speech / "logprobs.npz", u=_create_log_probs())
        decode([speech], self.lang.directory, self.graph, self.out_dir, workers=1)
        _check_equal(
            read_table(self.out_dir / "speech/hyp.txt"), {"u": _FIRST_PASS_TEXT}
        )

    def rescore_stored_lattice(self) -> None:
        actual = rescore_lattices(self.out_dir / "speech", [self.lm], self.weights)
        _check_equal(actual, {"u": _REFERENCE})

    def rescore_k2_fsa(self) -> None:
        import k2
        import torch

        graph = k2.Fsa.from_dict(torch.load(self.graph, weights_only=False))
        graph.lm_scores = graph.scores.clone()
        log_probs = torch.from_numpy(_create_log_probs())
        segments = torch.tensor([[0, 0, len(log_probs)]], dtype=torch.int32)
        dense = k2.DenseFsaVec(log_probs[None], segments)
        lattice = k2.intersect_dense_pruned(graph, dense, 20, 8, 30, 1000)
        rescorer = Rescorer(self.lm, self.lang.directory / "words.txt")
        (best,) = rescorer.rescore_with_whole_lattice(lattice, [1.0]).values()
        labels = best.aux_labels.values.tolist()
        words = [self.lang.words[label] for label in labels if label > 0]
        _check_equal(" ".join(words), _REFERENCE)


def check_installation() -> Iterator[Finding]:
    """Trains, compiles, decodes and rescores with this environment's torch and k2.

    The steps that need k2 are skipped if it is not installed, and fail if it is broken.

    Yields:
        The name, outcome and detail of each step, as soon as it ends.
    """
    with tempfile.TemporaryDirectory(prefix="lwrnnlm-") as directory:
        task, skip_reason = _SelfTest(Path(directory)), ""
        steps = {
            "Train an n-gram": task.train_lm,
            "Rescore an N-best list": task.rescore_list,
            "Compile an HLG": task.compile_hlg,
            "Decode with it": task.decode_speech,
            "Rescore the stored lattice": task.rescore_stored_lattice,
            "Load, search and rescore as an icefall script does": task.rescore_k2_fsa,
        }
        for name, step in steps.items():
            if step == task.decode_speech and not skip_reason and not find_spec("k2"):
                skip_reason = "k2 is not installed."
            if skip_reason:
                yield Finding(name, "skipped", skip_reason)
                continue
            try:
                step()
            except Exception as error:
                # A mismatched library can raise any exception type.
                detail = str(error) if isinstance(error, LwrnnlmError) else repr(error)
                yield Finding(name, "failed", detail)
                skip_reason = "An earlier step failed."
            else:
                yield Finding(name, "ok")
