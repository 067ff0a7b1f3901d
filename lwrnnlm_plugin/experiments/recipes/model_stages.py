"""Stages 1 to 6, which train the paper's language models from ``EXP_DIR/data``."""

import os
from collections.abc import Iterable

from lwrnnlm_plugin.experiments.recipes.options import UsageError, declare_option
from lwrnnlm_plugin.experiments.recipes.recipe import Recipe, Stage, Step, create_step

_APPROXIMATED_MODELS = ("RNN", "LW", "LRN")


class ModelRecipe(Recipe):
    """A recipe that trains n-grams, RNN, LW and LRN, and mixes their n-grams."""

    option_heading = "Model options, which override the preset"

    order: str = declare_option("N", "The order of every n-gram.")
    lw_instances: str = declare_option("N", "The number of Gibbs chains.")
    lw_sweeps: str = declare_option("N", "The number of sweeps of each chain.")
    rnn_instances: str = declare_option("N", "The number of word-level networks.")
    lrn_instances: str = declare_option(
        "N", "The number of latent-word networks; at most --lw-instances."
    )
    rnn_options: str = declare_option("TEXT", "More options for 'lwrnnlm train rnn'.")
    lw_options: str = declare_option("TEXT", "More options for 'lwrnnlm train lw'.")
    lrn_options: str = declare_option("TEXT", "More options for 'lwrnnlm train lwrnn'.")
    approximate_options: str = declare_option(
        "TEXT", "More options for 'lwrnnlm approximate'."
    )
    sampled_words: str = declare_option(
        "N", "The size of the sampled text that each n-gram approximation represents."
    )
    max_ngrams: str = declare_option("N", "The size limit of each first-pass model.")
    num_paths: str = declare_option("N", "The length of the N-best lists.")
    scoring: str = declare_option(
        "NAME", "marginal or viterbi, for LW and LRN.", choices=("marginal", "viterbi")
    )
    device: str = declare_option(
        "NAME", "cpu, cuda or cuda:N, for the networks and the acoustic model."
    )
    plain_epochs: str = declare_option("N")

    @property
    def lm_dir(self) -> str:
        """The parent directory of all models."""
        return f"{self.exp_dir}/lm"

    @property
    def train_path(self) -> str:
        """The training text that stage 0 writes."""
        return f"{self.exp_dir}/data/train.txt"

    @property
    def valid_path(self) -> str:
        """The validation text that stage 0 writes."""
        return f"{self.exp_dir}/data/valid.txt"

    @property
    def words_path(self) -> str:
        """The vocabulary that stage 0 writes."""
        return f"{self.exp_dir}/data/words.txt"

    @property
    def text_arguments(self) -> list[str]:
        """The arguments that give a training command its text and vocabulary."""
        return ["--text", self.train_path, "--vocab", self.words_path]

    def format_ngram_name(self, kinds: str) -> str:
        """Appends the order to each kind: ``LW+LRN`` gives ``LW3g+LRN3g``."""
        return "+".join(f"{kind}{self.order}g" for kind in kinds.split("+"))

    def get_ngram_path(self, kinds: str) -> str:
        """Returns the directory of the n-gram that :meth:`format_ngram_name` names."""
        return f"{self.lm_dir}/{self.format_ngram_name(kinds)}"

    def create_text_step(self, train_path: str, valid_path: str, *options: str) -> Step:
        """Returns the step that writes ``EXP_DIR/data``."""
        output = f"{self.exp_dir}/data"
        return create_step(output, "prepare_text", train_path, valid_path, *options)

    def check_earlier_stages(self) -> None:
        if self.stage > 0 and not os.path.isfile(self.valid_path):
            raise UsageError(f"{self.valid_path} is missing. Run stage 0 first.")

    def list_stages(self) -> list[Stage]:
        return [
            Stage("data", self.prepare_data),
            Stage("n-grams", self.train_ngrams),
            Stage("RNN", self.train_rnn),
            Stage("LW", self.train_lw),
            Stage("LRN", self.train_lrn),
            Stage("approximation", self.approximate_models),
            Stage("mixing and pruning", self.mix_and_prune),
        ]

    def prepare_data(self) -> None:
        """Stage 0: writes ``EXP_DIR/data``, and the sets to evaluate on."""
        raise NotImplementedError

    def train_ngrams(self) -> None:
        """Stage 1: trains the Kneser-Ney and Pitman-Yor n-grams."""
        self.runner.run_parallel(
            create_step(
                self.get_ngram_path(kind),
                *("lwrnnlm", "train", "ngram", *self.text_arguments),
                *("--order", self.order, "--smoothing", kind.lower()),
            )
            for kind in ("MKN", "HPY")
        )

    def _train_model(self, name: str, kind: str, *arguments: str) -> None:
        output = f"{self.lm_dir}/{name}"
        self.runner.run(create_step(output, "lwrnnlm", "train", kind, *arguments))

    def train_rnn(self) -> None:
        """Stage 2: trains RNN, and with ``--plain-epochs`` continues it as LSTM."""
        valid = ["--valid", self.valid_path]
        options = ["--instances", self.rnn_instances, *self.rnn_options.split()]
        self._train_model("RNN", "rnn", *self.text_arguments, *valid, *options)
        if epochs := self.plain_epochs:
            options += [f"--epochs={epochs}", f"--tuning-epochs={epochs}"]
            inputs = ["--text", self.train_path, *valid, "--init", f"{self.lm_dir}/RNN"]
            self._train_model("LSTM", "rnn", *inputs, *options)

    def train_lw(self) -> None:
        """Stage 3: trains the latent words model."""
        options = ["--order", self.order, "--instances", self.lw_instances]
        options += ["--sweeps", self.lw_sweeps, *self.lw_options.split()]
        self._train_model("LW", "lw", *self.text_arguments, *options)

    def train_lrn(self) -> None:
        """Stage 4: trains the latent words RNN."""
        arguments = ["--lw", f"{self.lm_dir}/LW", "--text", self.train_path]
        arguments += ["--valid", self.valid_path, "--instances", self.lrn_instances]
        arguments += [*self.rnn_options.split(), *self.lrn_options.split()]
        if "--no-warm-start" not in self.lrn_options:
            arguments += ["--init", f"{self.lm_dir}/RNN"]
            if "epochs" not in self.lrn_options:
                # Otherwise the --epochs of rnn_options would apply to the warm start.
                arguments += ["--tuning-epochs", "2"]
        self._train_model("LRN", "lwrnn", *arguments)

    def approximate_models(self) -> None:
        """Stage 5: approximates RNN, LW and LRN as n-grams."""
        options = ["--order", self.order, "--words", self.sampled_words]
        options += self.approximate_options.split()
        for name in _APPROXIMATED_MODELS:
            command = ["lwrnnlm", "approximate", f"{self.lm_dir}/{name}", *options]
            self.runner.run(create_step(self.get_ngram_path(name), *command))

    def create_mix_step(self, output: str, paths: Iterable[str], *options: str) -> Step:
        """Returns the step that mixes the models at ``paths``, tuned on validation."""
        valid = ["--valid", self.valid_path]
        return create_step(output, "lwrnnlm", "mix", *paths, *valid, *options)

    def mix_and_prune(self) -> None:
        """Stage 6: mixes the n-grams. Subclasses add their pruning."""
        mixtures = {
            "ALL": ("MKN", "HPY", *_APPROXIMATED_MODELS),
            "RNN+LRN": ("RNN", "LRN"),
            "LW+LRN": ("LW", "LRN"),
        }
        self.runner.run_parallel(
            self.create_mix_step(
                self.get_ngram_path(name), map(self.get_ngram_path, kinds)
            )
            for name, kinds in mixtures.items()
        )
