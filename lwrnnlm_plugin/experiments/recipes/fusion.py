"""The recipe that compares kinds of LM fusion."""

from pathlib import Path

from lwrnnlm_plugin.experiments.recipes.options import (
    UsageError,
    check_exists,
    declare_option,
)
from lwrnnlm_plugin.experiments.recipes.recipe import (
    Recipe,
    Stage,
    Step,
    create_step,
    repeat_option,
)


class FusionRecipe(Recipe):
    """No LM, shallow, deep and cold fusion in a small listen-attend-spell decoder.

    Trains the decoder on a CTC model's stored outputs, and fuses character LMs into it:

      run.sh --lm-text TEXT --train DIR --test DIR [--test DIR ...]
    """

    extras = "fusion"

    lm_text: str = declare_option(
        "FILE",
        "The LMs' training text, one sentence per line. It may be compressed.",
        is_path=True,
    )
    train: str = declare_option(
        "DIR", "A directory with text, utt2spk and logprobs.npz.", is_path=True
    )
    test: list[str] = declare_option(
        "DIR",
        "A directory with text and logprobs.npz. Repeat it for more sets.",
        (),
        is_path=True,
    )
    tokens: str = declare_option(
        "FILE",
        "The characters of logprobs.npz, with | after each word. Default: the "
        "tokens.txt in the parent directory of --train.",
        is_path=True,
    )
    held_out: str = declare_option(
        "N", "The number of speakers of --train to hold out for tuning.", "2"
    )
    train_words: str = declare_option(
        "N", "The number of words to train on; 0 is all.", "1000000"
    )
    order: str = declare_option("N", "The order of the character n-gram.", "6")
    rnn_options: str = declare_option(
        "TEXT",
        "Options for 'lwrnnlm train rnn'.",
        "--hidden-size 256 --dropout 0 --no-tied --epochs 1",
    )
    las_options: str = declare_option("TEXT", "Options for 'lwrnnlm train-las'.")
    fuse_options: str = declare_option(
        "TEXT", "Options for 'lwrnnlm fuse'.", "--beam 4 --margin 8"
    )
    seed: str = declare_option("N", "The random seed of the decoders.", "0")
    stop_stage: int = declare_option("N", "The last stage to run.", 4)

    def configure(self, exp_root: str) -> None:
        if not (self.lm_text and self.train and self.test):
            raise UsageError("give --lm-text, --train and --test. See --help.")
        self.set_defaults(exp_dir=exp_root, tokens=f"{self.train}/../tokens.txt")
        check_exists(self.tokens)
        self.sets = [(Path(path).name, path) for path in self.test]
        self.data_dir = f"{self.exp_dir}/data"
        self.speech_dir = f"{self.exp_dir}/speech"
        self.las_dir = f"{self.exp_dir}/las"
        self.results_dir = f"{self.exp_dir}/results"
        self.dev_path = f"{self.speech_dir}/valid"
        self.rnn_path = f"{self.exp_dir}/lm/RNN"
        self.ngram_path = f"{self.exp_dir}/lm/ngram"

    def list_stages(self) -> list[Stage]:
        return [
            Stage("data", self.prepare_data),
            Stage("character LMs", self.train_lms),
            Stage("decoders", self.train_decoders),
            Stage("decoding", self.decode_sets),
            Stage("report", self.write_report),
        ]

    def prepare_data(self) -> None:
        """Stage 0: holds out speakers for tuning, and prepares the text."""
        command = ["fusion_split", self.train, "--held-out", self.held_out]
        self.runner.run(create_step(self.speech_dir, *command))
        command = ["prepare_text", self.lm_text, self.dev_path]
        command += ["--train-words", self.train_words]
        self.runner.run(create_step(self.data_dir, *command))

    def train_lms(self) -> None:
        """Stage 1: trains a character RNN and a character n-gram."""
        text = ["--text", f"{self.data_dir}/train.txt"]
        text += ["--unit", "char", "--word-boundary", "|"]
        rnn_options = [
            "--valid",
            f"{self.data_dir}/valid.txt",
            *self.rnn_options.split(),
        ]
        self.runner.run_parallel(
            create_step(output, "lwrnnlm", "train", kind, *text, *options)
            for output, kind, options in (
                (self.rnn_path, "rnn", rnn_options),
                (
                    self.ngram_path,
                    "ngram",
                    ["--order", self.order, "--smoothing", "hpy"],
                ),
            )
        )

    def _create_decoder_step(self, name: str, *options: str) -> Step:
        command = ["lwrnnlm", "train-las", "--train", f"{self.speech_dir}/train"]
        command += ["--valid", self.dev_path, "--tokens", self.tokens]
        command += ["--seed", self.seed, *self.las_options.split(), *options]
        return create_step(f"{self.las_dir}/{name}", *command)

    def train_decoders(self) -> None:
        """Stage 2: trains the decoders. Deep fusion starts from the one with no LM."""
        cold_fusion = ["--fusion", "cold", "--lm"]
        self.runner.run_parallel(
            [
                self._create_decoder_step("no-lm"),
                self._create_decoder_step("cold", *cold_fusion, self.rnn_path),
                self._create_decoder_step("cold-ngram", *cold_fusion, self.ngram_path),
            ]
        )
        options = ["--fusion", "deep", "--lm", self.rnn_path]
        options += ["--init", f"{self.las_dir}/no-lm"]
        # Like the other decoders, this one is trained on one core.
        self.runner.run_parallel([self._create_decoder_step("deep", *options)])

    def _create_decoding_step(self, system: str, decoder: str, *options: str) -> Step:
        """Returns the step that tunes and decodes. Its output lists the weights."""
        command = ["lwrnnlm", "fuse", "--las", f"{self.las_dir}/{decoder}"]
        command += repeat_option("--speech", map("=".join, self.sets))
        command += ["--tune-on", self.dev_path, "--baseline-name", system]
        command += [*self.fuse_options.split(), *options]
        command += [
            "--cache-dir",
            f"{self.exp_dir}/cache",
            "--out-dir",
            self.results_dir,
        ]
        return Step(
            f"{self.exp_dir}/weights/{system}.md", command, captures_stdout=True
        )

    def decode_sets(self) -> None:
        """Stage 3: decodes the test sets with every system."""
        lms = [f"shallow={self.rnn_path}", f"shallow-ngram={self.ngram_path}"]
        systems = [
            ("no-lm", "no-lm", *repeat_option("--lm", lms)),
            *((name, name) for name in ("deep", "cold", "cold-ngram")),
            ("cold-swapped", "cold", "--swap-lm", self.ngram_path),
        ]
        self.runner.run_parallel(self._create_decoding_step(*row) for row in systems)

    def write_report(self) -> None:
        """Stage 4: writes the report, and prints its tables."""
        report_dir = f"{self.exp_dir}/report"
        command = ["fusion_report", self.results_dir, self.las_dir]
        command += repeat_option("--set", (name for name, _ in self.sets))
        self.runner.run(Step(report_dir, [*command, "--out-dir", report_dir]))
        print(Path(report_dir, "fusion.md").read_text("utf-8"), end="")
