"""A small working directory: generated text, synthetic model outputs, and commands."""

import json
import shlex
import zipfile
from pathlib import Path

import numpy as np
from fixtures import run
from graph_helpers import TOKENS, create_ctc_log_probs, write_table

from lwrnnlm_plugin.core.manifest import MANIFEST_NAME, read_entries

# Each noun has a confusable one, which differs in one letter and in its article.
_NOUNS = {"THE": ["CAT", "DOG", "GOAT"], "A": ["BAT", "HOG", "COAT"]}
_CONFUSIONS = dict(zip(*_NOUNS.values(), strict=True))
_CONFUSIONS |= {confusion: noun for noun, confusion in _CONFUSIONS.items()}
_NETWORK = "--text train.txt --valid valid.txt --hidden-size 16 --epochs 2"
_DECODE = "decode --lang-dir lang --tune-on data/dev --speech data/test"

# The command that creates each output, in dependency order.
COMMANDS = {
    "1gram": "train ngram --text train.txt --order 1 --out",
    "3gram.arpa": "train ngram --text train.txt --order 3 --out",
    "lw": "train lw --text train.txt --instances 2 --sweeps 2 --out",
    "rnn": f"train rnn {_NETWORK} --instances 2 --out",
    "lrn": f"train lwrnn --lw lw {_NETWORK} --out",
    "sampled.txt.gz": "sample lw --words 500 --out",
    "lw.arpa": "approximate lw --order 2 --words 500 --out",
    "mixture": "mix 3gram.arpa rnn --valid valid.txt --out",
    "pruned": "prune 3gram.arpa --max-ngrams 40 --out",
    "rescored": "rescore --nbest test.jsonl --tune-on dev.jsonl --lm 3gram.arpa "
    "--out-dir",
    "report": "report --results . --system rescored --set test --out-dir",
    "lang": "lang 1gram --tokens tokens.txt --out",
    "HLG.fst": "compile 1gram --lang-dir lang --out",
    "HLG.pt": "compile 1gram --lang-dir lang --out",
    "first-pass": f"{_DECODE} --graph HLG.pt --out-dir",
    "nbest.jsonl": "nbest --lattices first-pass/test --num-paths 5 --out",
    "lattices": "rescore-lattices --lattices first-pass/test --tune-on first-pass/dev "
    "--lm 3gram.arpa --frame-shift 0.02 --out-dir",
}
NEED_K2 = list(COMMANDS)[list(COMMANDS).index("HLG.pt") :]


def command(output, path=None):
    """Returns the arguments that create ``output``, at its default path or ``path``."""
    return [*shlex.split(COMMANDS[output]), str(path or output)]


def make(*outputs):
    for output in outputs:
        run(*command(output))


def sample_sentences(rng, count):
    def sample_phrase():
        article = rng.choice(list(_NOUNS))
        return f"{article} {rng.choice(_NOUNS[article])}"

    verbs = ["SEES", "HAS", "GETS"]
    return [
        f"{sample_phrase()} {rng.choice(verbs)} {sample_phrase()}" for _ in range(count)
    ]


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def _write_set(directory, name, rng, count):
    """The last word of every other utterance is misrecognized."""
    refs = {f"{name}-{i}": text for i, text in enumerate(sample_sentences(rng, count))}
    outputs, lists = {}, []
    for i, (key, text) in enumerate(refs.items()):
        start, last = text.rsplit(" ", 1)
        candidates = [text, f"{start} {_CONFUSIONS[last]}"][:: 1 if i % 2 else -1]
        outputs[key] = np.maximum(
            create_ctc_log_probs(candidates[0]),
            create_ctc_log_probs(candidates[1]) - 0.4,
        )
        top_score = -rng.random()
        hyps = [
            {"text": hypothesis, "score": top_score - 0.8 * rank}
            for rank, hypothesis in enumerate(candidates)
        ]
        lists.append(json.dumps({"id": key, "ref": text, "hyps": hyps}))
    write_lines(directory / f"{name}.jsonl", lists)
    write_lines(directory / f"data/{name}/text", map(" ".join, refs.items()))
    np.savez(directory / f"data/{name}/logprobs.npz", **outputs)


def write_inputs(directory):
    """Writes the texts, ``tokens.txt``, and the sets ``dev`` and ``test``."""
    directory, rng = Path(directory), np.random.default_rng(0)
    for name, count in {"train": 300, "valid": 30, "test": 30}.items():
        write_lines(directory / f"{name}.txt", sample_sentences(rng, count))
    write_table(directory / "tokens.txt", TOKENS)
    _write_set(directory, "dev", rng, 24)
    _write_set(directory, "test", rng, 10)


def contents(directory):
    """Returns every file's content by name, without an archive's dates."""

    def read_content(file):
        if file.name == MANIFEST_NAME:
            # An archive's checksum covers its dates.
            entries = read_entries(file.parent)
            return sorted(
                entry.name if entry.name.endswith(".npz") else str(entry)
                for entry in entries
            )
        if file.suffix != ".npz" or file.name.startswith("."):
            return file.read_bytes()
        with zipfile.ZipFile(file) as archive:
            return [(name, archive.read(name)) for name in archive.namelist()]

    files = (file for file in Path(directory).rglob("*") if file.is_file())
    return {str(file.relative_to(directory)): read_content(file) for file in files}
