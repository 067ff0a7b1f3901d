"""The recipe for the Corpus of Spontaneous Japanese."""

import os
from pathlib import Path

from lwrnnlm_plugin.experiments.recipes.options import (
    BOOLEANS,
    UsageError,
    check_choice,
    check_exists,
    declare_option,
    format_options,
    parse_integer,
)
from lwrnnlm_plugin.experiments.recipes.recipe import create_step
from lwrnnlm_plugin.experiments.recipes.speech_stages import SpeechRecipe

_SOURCE_OPTIONS = ("corpus_dir", "manifest_dir", "lm_text", "stand_in")
_GRAPH_STAGE = 8
_PRESETS: dict[str, dict[str, str | int]] = {
    "best": {
        "rnn_instances": 2,
        "lrn_instances": 2,
        "sampled_words": 100_000_000,
        "rnn_options": "--hidden-size 512 --dropout 0.1 --epochs 4",
        "lrn_options": "--tuning-epochs 1",
    },
    "paper": {
        "rnn_instances": 1,
        "lrn_instances": 10,
        "scoring": "viterbi",
        "sampled_words": 200_000_000,
        "rnn_options": "--architecture elman --no-tied --dropout 0 --hidden-size 500 "
        "--classes 500",
        "lrn_options": "--no-warm-start",
        "approximate_options": "--method sample",
    },
    "small": {
        "rnn_instances": 1,
        "lrn_instances": 2,
        "lw_instances": 4,
        "sampled_words": 300_000,
        "rnn_options": "--hidden-size 64",
        "num_paths": 100,
    },
    "tiny": {
        "rnn_instances": 1,
        "lrn_instances": 1,
        "lw_instances": 2,
        "lw_sweeps": 2,
        "sampled_words": 20_000,
        "rnn_options": "--hidden-size 32 --epochs 4",
        "num_paths": 10,
        "stand_in_size": 60,
        "eval_sets": "eval1",
        "table": "short",
    },
}
_DEFAULTS: dict[str, str | int] = {
    "order": 3,
    "vocab_size": 80_000,
    "train_words": 0,
    "lw_instances": 10,
    "lw_sweeps": 8,
    "scoring": "marginal",
    "max_ngrams": 5_000_000,
    "num_paths": 1000,
    "valid_utterances": 1000,
    "eval_sets": "eval1 eval2 eval3",
    "lattice_rescoring": "true",
    "stand_in_size": 300,
    "metric": "cer",
}


class CsjRecipe(SpeechRecipe):
    """The paper's Table 2 on the Corpus of Spontaneous Japanese.

    Trains all the models, decodes with each, and prints perplexity, WER and CER. Give
    exactly one of --corpus-dir, --manifest-dir, --lm-text and --stand-in true:

      run.sh --corpus-dir CSJ --acoustic-model encoder.onnx --tokens tokens.txt
    """

    extras = "speech,japanese"

    corpus_dir: str = declare_option(
        "DIR",
        "CSJ's USB edition, which holds MORPH/SDB and, for decoding, WAV. NINJAL "
        "licenses it (https://clrd.ninjal.ac.jp/csj/en/); it cannot be downloaded.",
        is_path=True,
    )
    manifest_dir: str = declare_option(
        "DIR",
        "CSJ as icefall prepares it: data/manifests, or the fbank directory.",
        is_path=True,
    )
    lm_text: str = declare_option(
        "FILE",
        "Other Japanese text, one sentence per line, with --valid-set.",
        is_path=True,
    )
    stand_in: str = declare_option(
        "true",
        "A miniature in CSJ's layout, with model-written text, synthetic speech and a "
        "small acoustic model. Its figures are not CSJ's.",
        choices=BOOLEANS,
    )
    preset: str = declare_option(
        "NAME",
        "best (ours, the default), paper (its settings), or for the stand-in small "
        "(its default) or tiny.",
        choices=tuple(_PRESETS),
    )
    transcript_mode: str = declare_option(
        "M",
        "disfluent or fluent, to match the acoustic model.",
        "disfluent",
        ("disfluent", "fluent"),
    )
    eval_sets: str = declare_option(
        "LIST", "Any of eval1, eval2, eval3 and excluded. Default: the first three."
    )
    valid_utterances: str = declare_option(
        "N", "The number of utterances of CSJ's valid set to tune on; 0 is all."
    )
    test: list[str] = declare_option(
        "[NAME=]PATH",
        "An out-of-domain set: a lhotse manifest, a Kaldi-style directory or text. "
        "Repeat it for more sets. It is segmented like the training text.",
        (),
    )
    valid_set: str = declare_option(
        "PATH", "Likewise, the validation set of --lm-text.", is_path=True
    )
    encoding: str = declare_option(
        "NAME", "The encoding of --lm-text, --valid-set and --test.", "utf-8"
    )
    vocab_size: str = declare_option("N", "The maximum size of the vocabulary.")
    train_words: str = declare_option("N", "The number of words to train on; 0 is all.")
    acoustic_model: str = declare_option(
        "M",
        "icefall's ONNX export (encoder*.onnx, a CTC model, or their directory), "
        "TorchScript, or a Hugging Face CTC model. Without one, the recipe makes the "
        "models, a graph and perplexities from the text alone.",
    )
    tokens: str = declare_option(
        "FILE", "The tokens.txt of an ONNX or TorchScript model.", is_path=True
    )
    bpe_model: str = declare_option(
        "FILE", "The acoustic model's sentencepiece model, if it has one.", is_path=True
    )
    head: str = declare_option("NAME", "ctc or transducer, for a model that has both.")
    stand_in_size: str = declare_option(
        "N", "The number of sentences of each training speaker of the stand-in."
    )
    stand_in_format: str = declare_option(
        "F",
        "onnx (the default) or torchscript, for the stand-in's acoustic model.",
        choices=("onnx", "torchscript"),
    )
    cer: str = declare_option("B", default="true", choices=BOOLEANS)

    def configure(self, exp_root: str) -> None:
        self.is_stand_in = self.stand_in == "true"
        self._check_combinations()
        if self.is_stand_in:
            self.set_defaults(
                preset="small",
                exp_dir=f"{exp_root}/stand-in",
                head="transducer",
                stand_in_format="onnx",
            )
        else:
            self.set_defaults(preset="best")
            self.job_megabytes = 3600
        self.set_defaults(**_PRESETS[self.preset])
        exp_dir = f"{exp_root}/{self.preset}-{self.transcript_mode}"
        self.set_defaults(exp_dir=exp_dir, **_DEFAULTS)
        if self.head:
            self.decode_options += f" --head {self.head}"
        self._resolve_paths()
        self._collect_sets()
        self.title = f"CSJ, {self.transcript_mode} transcripts, {self.preset} preset"
        self.note = (
            "Words are CSJ's short units, in utterances joined as icefall joins them."
        )
        if self.is_stand_in:
            self._configure_stand_in()
        elif self.lm_text:
            self.title = f"{Path(self.lm_text).name}, {self.preset} preset"
            self.note = (
                "These are not CSJ's figures. Words are UniDic's short units, without "
                "punctuation."
            )
        self.text_dir = f"{self.exp_dir}/text"
        # lhotse writes files in the locale's encoding, and draws a bar for each part.
        self.environment |= {"PYTHONUTF8": "1", "TQDM_DELAY": "5"}
        super().configure(exp_root)
        self.needs_k2 = self.needs_k2 and bool(self.acoustic_model)

    def _check_combinations(self) -> None:
        sources = (self.corpus_dir, self.manifest_dir, self.lm_text, self.is_stand_in)
        if sum(map(bool, sources)) != 1:
            options = self.get_options()
            raise UsageError(
                "this recipe needs exactly one source of text. Give one of these:\n"
                + format_options({name: options[name] for name in _SOURCE_OPTIONS})
            )
        if self.is_stand_in:
            if self.acoustic_model or self.tokens:
                raise UsageError(
                    "the stand-in trains its own acoustic model. Remove "
                    "--acoustic-model and --tokens."
                )
        elif self.stand_in_size or self.stand_in_format:
            raise UsageError(
                "--stand-in-size and --stand-in-format need --stand-in true."
            )
        elif (self.head or self.decode_options) and not self.acoustic_model:
            raise UsageError("--head and --decode-options need an --acoustic-model.")
        if self.lm_text and (
            self.eval_sets or self.valid_utterances or self.transcript_mode == "fluent"
        ):
            raise UsageError(
                "--eval-sets, --valid-utterances and --transcript-mode have no effect "
                "with --lm-text."
            )
        if self.encoding != "utf-8" and not (self.lm_text or self.test):
            raise UsageError(
                "--encoding has no effect without --lm-text or --test. CSJ itself is "
                "Shift-JIS."
            )
        if bool(self.lm_text) != bool(self.valid_set):
            raise UsageError("--lm-text and --valid-set go together.")

    def _resolve_paths(self) -> None:
        """Makes the input paths absolute, and checks a local acoustic model."""
        for name, option in self.get_options().items():
            if option.is_path and (path := getattr(self, name)):
                setattr(self, name, os.path.abspath(path))
        if self.acoustic_model.endswith((".pt", ".onnx")):
            check_exists(self.acoustic_model)
        if os.path.exists(self.acoustic_model):
            self.acoustic_model = os.path.abspath(self.acoustic_model)
            is_hugging_face = any(
                os.path.isfile(f"{self.acoustic_model}/{name}")
                for name in ("preprocessor_config.json", "vocab.json")
            )
            if not (is_hugging_face or self.tokens):
                raise UsageError(
                    "give --tokens, such as icefall's data/lang_char/tokens.txt."
                )

    def _collect_sets(self) -> None:
        """Lists the held-out parts of CSJ, and the sets that need word segmentation."""
        self.csj_parts: list[str] = []
        self.unsegmented_sets: dict[str, str] = {}
        if self.lm_text:
            self.unsegmented_sets["valid"] = self.valid_set
        else:
            self.csj_parts = ["valid", *self.eval_sets.split()]
            for name in self.csj_parts[1:]:
                check_choice("eval_sets", name, ("eval1", "eval2", "eval3", "excluded"))
        for value in self.test:
            name, _, path = value.partition("=")
            if os.path.exists(value) or not path:
                name, path = Path(value).name.partition(".")[0], value
            check_exists(path)
            self._add_set(name, os.path.abspath(path))

    def _add_set(self, name: str, path: str) -> None:
        if name in ("", *self.csj_parts, *self.unsegmented_sets) or "/" in name:
            raise UsageError(
                f"the set name {name!r} is invalid or in use. Give {path} another "
                "name, as NAME=PATH."
            )
        self.unsegmented_sets[name] = path

    def _configure_stand_in(self) -> None:
        self.stand_in_steps = 5 * parse_integer("stand_in_size", self.stand_in_size, 1)
        self.stand_in_dir = f"{self.exp_dir}/stand-in/data"
        self.corpus_dir = f"{self.stand_in_dir}/CSJ"
        self._add_set("shop", f"{self.stand_in_dir}/shop")
        self.acoustic_model = f"{self.exp_dir}/stand-in/{self.stand_in_format}"
        self.tokens = f"{self.acoustic_model}/tokens.txt"
        if self.stand_in_format == "torchscript":
            self.acoustic_model += "/cpu_jit.pt"
        self.extras += ",onnx"
        self.title = "A stand-in, not CSJ"
        self.note = (
            "These are not CSJ's figures. The text is model-written and the speech is "
            "synthetic tones, so they show only that the stages work."
        )

    def list_sets(self) -> list[tuple[str, str]]:
        sets = [(name, f"{self.text_dir}/{name}.jsonl.gz") for name in self.csj_parts]
        for name in self.unsegmented_sets:
            prefix = f"{self.exp_dir}/sets/{name}"
            candidates = (f"{prefix}.txt", f"{prefix}.jsonl.gz", prefix)
            if not (path := next(filter(os.path.exists, candidates), None)):
                raise UsageError(f"the set {name} is not prepared. Run stage 0 first.")
            sets.append((name, path))
        return sets

    def check_earlier_stages(self) -> None:
        super().check_earlier_stages()
        if self.stage > 0:
            self.list_sets()

    def _prepare_corpus(self) -> None:
        """Writes the segmented training text, CSJ's sets and the stand-in's model."""
        manifest_dir, mode = self.manifest_dir, ["--mode", self.transcript_mode]
        steps = []
        if self.is_stand_in:
            command = ["csj_stand_in", "--sentences", self.stand_in_size]
            self.runner.run(create_step(self.stand_in_dir, *command))
        if self.corpus_dir:
            manifest_dir = f"{self.exp_dir}/manifests"
            self.runner.run(create_step(manifest_dir, "csj_manifests", self.corpus_dir))
        if self.is_stand_in:
            command = ["csj_stand_in_model", manifest_dir, *mode]
            command += ["--steps", str(self.stand_in_steps)]
            command += ["--model-format", self.stand_in_format]
            steps.append(create_step(os.path.dirname(self.tokens), *command))
        if self.lm_text:
            command = [
                "csj_segment",
                f"train={self.lm_text}",
                "--encoding",
                self.encoding,
            ]
        else:
            command = ["csj_sets", manifest_dir, *mode]
            command += ["--valid-utterances", self.valid_utterances]
        self.runner.run_parallel([*steps, create_step(self.text_dir, *command)])

    def prepare_data(self) -> None:
        self._prepare_corpus()
        train_path = f"{self.text_dir}/train.txt"
        if self.unsegmented_sets:
            command = ["csj_segment", *map("=".join, self.unsegmented_sets.items())]
            if not self.lm_text:
                command += ["--like", train_path]
            command += ["--encoding", self.encoding]
            self.runner.run(create_step(f"{self.exp_dir}/sets", *command))
        _, valid_path = self.list_sets()[0]
        options = ["--train-words", self.train_words, "--vocab-size", self.vocab_size]
        self.runner.run(self.create_text_step(train_path, valid_path, *options))
        # Decoding now reveals a faulty acoustic model or missing audio before training.
        # A run that stops before the graph stage needs no audio.
        lacks_audio = any(
            os.path.exists(f"{self.text_dir}/{name}.missing") for name in self.csj_parts
        )
        if not lacks_audio or self.stop_stage >= _GRAPH_STAGE:
            self.prepare_decoding()
