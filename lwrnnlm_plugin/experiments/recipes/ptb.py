"""The Penn Treebank recipe."""

from pathlib import Path

from lwrnnlm_plugin.experiments.recipes.model_stages import ModelRecipe
from lwrnnlm_plugin.experiments.recipes.options import declare_option
from lwrnnlm_plugin.experiments.recipes.recipe import Stage, Step, create_step

_PRESETS: dict[str, dict[str, str | int]] = {
    "paper": {
        "rnn_instances": 10,
        "lrn_instances": 10,
        "scoring": "viterbi",
        "rnn_options": "--architecture elman --hidden-size 200 --no-tied --dropout 0 "
        "--epochs 4",
        "lrn_options": "--no-warm-start",
        "approximate_options": "--method sample",
    },
    "best": {
        "rnn_instances": 3,
        "lrn_instances": 2,
        "scoring": "marginal",
        "max_ngrams": 100_000_000,
        "rnn_options": "--hidden-size 384 --dropout 0.35 --epochs 12",
    },
}


class PtbRecipe(ModelRecipe):
    """The paper's Table 1: perplexities on Penn Treebank.

    Trains all the models, and prints their perplexities beside the paper's. It needs
    neither k2 nor speech. Stage 8 compares a feed-forward and a factorized model with
    n-grams of the same orders.
    """

    extras = "ptb"

    preset: str = declare_option(
        "NAME", "paper (its settings) or best (ours).", "best", tuple(_PRESETS)
    )
    other_text: str = declare_option(
        "FILE", "Out-of-domain English text to score as well.", is_path=True
    )

    def configure(self, exp_root: str) -> None:
        self.set_defaults(**_PRESETS[self.preset])
        self.set_defaults(
            exp_dir=f"{exp_root}/{self.preset}",
            order=5,
            lw_instances=10,
            lw_sweeps=8,
            sampled_words=200_000_000,
        )
        self.ptb_dir = f"{self.exp_dir}/ptb"

    def list_stages(self) -> list[Stage]:
        return [
            *super().list_stages(),
            Stage("perplexity", self.compute_perplexities),
            Stage("feed-forward and factorized models", self.compare_window_models),
        ]

    def prepare_data(self) -> None:
        options = ["--other", self.other_text] if self.other_text else []
        self.runner.run(create_step(self.ptb_dir, "prepare_ptb", *options))
        paths = (f"{self.ptb_dir}/{part}.txt" for part in ("train", "valid"))
        self.runner.run(self.create_text_step(*paths))

    def mix_and_prune(self) -> None:
        """Stage 6: also prunes ALL to ``--max-ngrams``, and to the size of MKN."""
        super().mix_and_prune()
        if self.max_ngrams:
            path = self.get_ngram_path("ALL")
            for output, *options in (
                (f"{path}.arpa", "--max-ngrams", self.max_ngrams),
                (f"{self.lm_dir}/pruned", "--like", self.get_ngram_path("MKN")),
            ):
                self.runner.run(create_step(output, "lwrnnlm", "prune", path, *options))

    def _print_table(self, name: str, *options: str) -> None:
        output = f"{self.exp_dir}/{name}"
        command = ["ptb_table", "--lm-dir", self.lm_dir, "--text-dir", self.ptb_dir]
        self.runner.run(Step(output, [*command, *options], captures_stdout=True))
        print(Path(output).read_text("utf-8"), end="")

    def compute_perplexities(self) -> None:
        """Stage 7: writes and prints ``table.md``."""
        self._print_table("table.md", "--order", self.order, "--scoring", self.scoring)

    def compare_window_models(self) -> None:
        """Stage 8: trains the window models, and writes and prints ``windows.md``."""
        mkn, feedforward = map(self.format_ngram_name, ("MKN", "FF"))
        inputs = [*self.text_arguments, "--valid", self.valid_path]
        options = ["--order", self.order, "--hidden-size", "384", "--dropout", "0.3"]
        commands = {
            feedforward: ["feedforward", *inputs, *options],
            "MF2g": ["factorised", *inputs],
            "KN2g": ["ngram", *self.text_arguments, "--order", "2"],
        }
        self.runner.run_parallel(
            create_step(f"{self.lm_dir}/{name}", "lwrnnlm", "train", *arguments)
            for name, arguments in commands.items()
        )
        rows = ["KN2g", "MF2g", "KN2g+MF2g", mkn, feedforward, f"{mkn}+{feedforward}"]
        self._print_table("windows.md", *(f"--row={row}" for row in rows))
