"""The demo recipe."""

from lwrnnlm_plugin.experiments.recipes.options import declare_option
from lwrnnlm_plugin.experiments.recipes.recipe import create_step
from lwrnnlm_plugin.experiments.recipes.speech_stages import SpeechRecipe


class DemoRecipe(SpeechRecipe):
    """Every stage in miniature, on Penn Treebank text and synthetic speech.

    Trains all the models, synthesizes held-out sentences with Piper voices, and
    recognizes them with wav2vec2.
    """

    extras = "speech,demo"
    title = "Demo, on synthetic speech"
    note = (
        "The speech is synthetic (Piper voices with added noise) and the sets are "
        "tiny, so these WERs show only that the stages work."
    )

    utterances: str = declare_option("N", "The size of each speech set.", "40")

    def configure(self, exp_root: str) -> None:
        self.set_defaults(
            exp_dir=exp_root,
            acoustic_model="facebook/wav2vec2-base-960h",
            order=3,
            lw_instances=4,
            lw_sweeps=5,
            rnn_instances=1,
            lrn_instances=2,
            rnn_options="--hidden-size 192 --epochs 3",
            lrn_options="--tuning-epochs 1",
            sampled_words=4_000_000,
            max_ngrams=400_000,
            num_paths=50,
            scoring="marginal",
        )
        super().configure(exp_root)

    def list_sets(self) -> list[tuple[str, str]]:
        return [(name, f"{self.exp_dir}/speech/{name}") for name in ("dev", "test")]

    def prepare_data(self) -> None:
        ptb_dir = f"{self.exp_dir}/ptb"
        self.runner.run(create_step(ptb_dir, "prepare_ptb", "--upper-case"))
        self.runner.run(
            self.create_text_step(f"{ptb_dir}/train.txt", f"{ptb_dir}/valid.txt")
        )
        options = ["--utterances", self.utterances, "--snr", "20"]
        self.runner.run_parallel(
            create_step(path, "speak", f"{ptb_dir}/{part}.txt", *options)
            for (_, path), part in zip(self.list_sets(), ("valid", "test"), strict=True)
        )
