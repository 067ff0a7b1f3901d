"""The recipe for LibriSpeech and other English speech."""

import os
from pathlib import Path

from lwrnnlm_plugin.experiments.recipes.options import UsageError, declare_option
from lwrnnlm_plugin.experiments.recipes.recipe import create_step
from lwrnnlm_plugin.experiments.recipes.speech_stages import SpeechRecipe

_DEFAULT_ACOUSTIC_MODEL = "facebook/wav2vec2-base-960h"
_PRESETS: dict[str, dict[str, str | int]] = {
    "small": {
        "train_words": 1_000_000,
        "sampled_words": 20_000_000,
        "max_ngrams": 1_200_000,
        "num_paths": 100,
        "rnn_options": "--epochs 8",
        "rnn_instances": 2,
        "lw_instances": 10,
        "lw_sweeps": 8,
        "lrn_instances": 2,
    },
    "full": {
        "train_words": 0,
        "sampled_words": 100_000_000,
        "max_ngrams": 5_000_000,
        "num_paths": 1000,
        "rnn_options": "--hidden-size 512 --dropout 0.15 --weight-decay 1 --epochs 5",
        "rnn_instances": 1,
        "lw_instances": 4,
        "lw_sweeps": 5,
        "lrn_instances": 1,
        "lrn_options": "--tuning-epochs 1",
        "plain_epochs": 3,
    },
}


class LibriSpeechRecipe(SpeechRecipe):
    """The paper's Table 2 on English speech.

    Trains all the models, decodes with each, and prints perplexity and WER:

      run.sh --corpus-dir LibriSpeech
      run.sh --lm-text TEXT --dev DIR --test DIR [--test DIR ...] --tokens FILE
    """

    extras = "speech"

    corpus_dir: str = declare_option(
        "DIR",
        "LibriSpeech. Its transcripts, dev-clean, test-clean and test-other are the "
        "defaults of --lm-text, --dev and --test.",
        is_path=True,
    )
    lm_text: str = declare_option(
        "FILE",
        "Training text, one sentence per line. It may be compressed.",
        is_path=True,
    )
    valid_text: str = declare_option(
        "FILE", "Validation text. Default: the transcripts of --dev.", is_path=True
    )
    dev: str = declare_option(
        "DIR",
        "A Kaldi-style directory or lhotse cuts, to tune decoding on.",
        is_path=True,
    )
    test: list[str] = declare_option(
        "DIR", "Likewise, to test on. Repeat it for more sets.", (), is_path=True
    )
    acoustic_model: str = declare_option(
        "M",
        "An ONNX, TorchScript or Hugging Face model. Default: each set's logprobs.npz, "
        f"or else {_DEFAULT_ACOUSTIC_MODEL}.",
    )
    tokens: str = declare_option(
        "FILE",
        "The tokens.txt of an ONNX or TorchScript model, or of logprobs.npz. Default: "
        "the one in the parent directory of --dev.",
        is_path=True,
    )
    bpe_model: str = declare_option(
        "FILE", "The acoustic model's sentencepiece model, if it has one.", is_path=True
    )
    preset: str = declare_option(
        "NAME", "small (1M words of the text) or full (all).", "small", tuple(_PRESETS)
    )
    train_words: str = declare_option("N", "The number of words to train on; 0 is all.")
    vocab_size: str = declare_option("N", "The maximum size of the vocabulary.")

    def configure(self, exp_root: str) -> None:
        self.set_defaults(**_PRESETS[self.preset])
        self.set_defaults(
            exp_dir=f"{exp_root}/{self.preset}",
            order=3,
            vocab_size=200_000,
            scoring="marginal",
        )
        if self.preset == "full":
            self.job_megabytes = 3600
        self.manifest_dir = f"{self.exp_dir}/manifests"
        if self.corpus_dir:
            self.set_defaults(
                lm_text=f"{self.manifest_dir}/train.txt",
                dev=f"{self.manifest_dir}/dev-clean.jsonl.gz",
            )
            self.test = self.test or [
                f"{self.manifest_dir}/test-{part}.jsonl.gz"
                for part in ("clean", "other")
            ]
        elif not (self.lm_text and self.dev and self.test):
            raise UsageError(
                "give --corpus-dir, or else --lm-text, --dev and --test. See --help."
            )
        if not self.acoustic_model and os.path.isfile(f"{self.dev}/logprobs.npz"):
            self.set_defaults(tokens=f"{self.dev}/../tokens.txt")
            if not os.path.isfile(self.tokens):
                raise UsageError("give --tokens, to name the columns of logprobs.npz.")
        else:
            self.set_defaults(acoustic_model=_DEFAULT_ACOUSTIC_MODEL)
        self.title = f"Perplexity and WER, {self.preset} preset"
        source = self.acoustic_model or "the stored log-probabilities"
        self.note = f"The acoustic scores are from {source}."
        super().configure(exp_root)

    def list_sets(self) -> list[tuple[str, str]]:
        paths = [self.dev, *self.test]
        return [(Path(path).name.partition(".jsonl")[0], path) for path in paths]

    def prepare_data(self) -> None:
        if self.corpus_dir:
            self.runner.run(
                create_step(self.manifest_dir, "prepare_librispeech", self.corpus_dir)
            )
        options = ["--train-words", self.train_words, "--vocab-size", self.vocab_size]
        self.runner.run(
            self.create_text_step(self.lm_text, self.valid_text or self.dev, *options)
        )
