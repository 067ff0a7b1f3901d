"""Stages 6 to 11, from trained models to the paper's Table 2."""

import json
import os
from pathlib import Path

from lwrnnlm_plugin.experiments.recipes.costs import (
    COST_FILE,
    format_cost_table,
    remove_cost_table,
)
from lwrnnlm_plugin.experiments.recipes.model_stages import ModelRecipe
from lwrnnlm_plugin.experiments.recipes.options import (
    BOOLEANS,
    UsageError,
    declare_option,
)
from lwrnnlm_plugin.experiments.recipes.recipe import (
    Stage,
    Step,
    create_step,
    log_event,
    repeat_option,
)

FIRST_PASS_STAGE = 9
_FIRST_PASS_KINDS = ("MKN", "HPY", "RNN", "LW", "LRN", "RNN+LRN", "LW+LRN", "ALL")
_RESCORING_MODELS = ("RNN", "LW+LRN", "RNN+LW+LRN")
_LATTICE_SUFFIX = "@lattice"


class SpeechRecipe(ModelRecipe):
    """A recipe that also decodes, rescores and reports.

    A system is a row of the table: an n-gram such as ``ALL3g``, or one followed by the
    models that rescore its first pass, such as ``ALL3g+RNN``. A set of plain text gets
    only perplexities. So do all sets if there is neither an acoustic model nor a
    ``logprobs.npz``.

    Attributes:
        title: The title of the report.
        note: The first note under its table.
    """

    option_heading = "Decoding options"
    title: str
    note: str

    table: str = declare_option(
        "NAME",
        "full, or short: MKN, ALL and the last rescored row.",
        choices=("full", "short"),
    )
    lattice_rescoring: str = declare_option(
        "B", "true repeats each rescored row on whole lattices.", choices=BOOLEANS
    )
    plain_epochs: str = declare_option(
        "N", "Adds the row MKN+LSTM, whose LSTM is RNN after N more epochs."
    )
    metric: str = declare_option(
        "NAME",
        "wer or cer: what decoding weights are tuned for.",
        choices=("wer", "cer"),
    )
    lang_options: str = declare_option("TEXT", "More options for 'lwrnnlm lang'.")
    decode_options: str = declare_option("TEXT", "More options for 'lwrnnlm decode'.")
    acoustic_model: str = declare_option("MODEL")
    tokens: str = declare_option("FILE", is_path=True)
    bpe_model: str = declare_option("FILE", is_path=True)
    cer: str = declare_option("B", default="false", choices=BOOLEANS)

    def configure(self, exp_root: str) -> None:
        """Sets the remaining defaults. A subclass calls this after its preset."""
        self.set_defaults(table="full", lattice_rescoring="false", metric="wer")
        self.needs_k2 = self.includes_stage(FIRST_PASS_STAGE)
        if self.acoustic_model:
            self.input_paths.add(self.acoustic_model)

    def list_sets(self) -> list[tuple[str, str]]:
        """Returns each evaluation set's name and path. The first is for tuning."""
        raise NotImplementedError

    def list_stages(self) -> list[Stage]:
        return [
            *super().list_stages(),
            Stage("perplexity", self.compute_perplexities),
            Stage("graphs", self.compile_graphs),
            Stage("first pass", self.decode_first_pass),
            Stage("rescoring", self.rescore_systems),
            Stage("report", self.write_report),
        ]

    @property
    def speech_sets(self) -> list[tuple[str, str]]:
        """The sets that can be decoded."""
        sets = self.list_sets()
        dev_path = sets[0][1]
        if not (self.acoustic_model or os.path.isfile(f"{dev_path}/logprobs.npz")):
            return []
        speech_sets = [
            (name, path)
            for name, path in sets
            if os.path.isdir(path) or ".jsonl" in os.path.basename(path)
        ]
        if sets[0] not in speech_sets:
            raise UsageError(
                f"{dev_path} has no speech, but decoding is tuned on it. Give a set "
                "with speech."
            )
        return speech_sets

    @property
    def dev_name(self) -> str:
        """The name of the set that decoding weights are tuned on."""
        return self.list_sets()[0][0]

    @property
    def lang_dir(self) -> str:
        """The lang directory."""
        return f"{self.exp_dir}/lang"

    @property
    def results_dir(self) -> str:
        """The results. Without speech, they stay apart from earlier transcripts."""
        return f"{self.exp_dir}/{'results' if self.speech_sets else 'perplexities'}"

    @property
    def first_pass_systems(self) -> list[str]:
        """The n-grams that decode."""
        kinds = _FIRST_PASS_KINDS if self.table == "full" else ("MKN", "ALL")
        return list(map(self.format_ngram_name, kinds))

    @property
    def nbest_systems(self) -> list[str]:
        """The systems that rescore N-best lists."""
        models = _RESCORING_MODELS if self.table == "full" else _RESCORING_MODELS[-1:]
        systems = [f"{self.format_ngram_name('ALL')}+{name}" for name in models]
        if self.plain_epochs:
            systems.append(f"{self.format_ngram_name('MKN')}+LSTM")
        return systems

    @property
    def lattice_systems(self) -> list[str]:
        """The systems that rescore whole lattices."""
        if self.lattice_rescoring != "true" or not self.speech_sets:
            return []
        return [system + _LATTICE_SUFFIX for system in self.nbest_systems]

    def _get_pruned_path(self, system: str) -> str:
        return f"{self.lm_dir}/pruned/{system}"

    def _list_member_paths(self, system: str) -> list[str]:
        """Returns a rescored system's pruned n-gram and its rescoring models."""
        ngram, *models = system.removesuffix(_LATTICE_SUFFIX).split("+")
        paths = [f"{self.lm_dir}/{model}" for model in models]
        return [self._get_pruned_path(ngram), *paths]

    def _read_graph_type(self) -> str:
        """Returns LG if the greedy pass found a transducer, and otherwise HLG."""
        try:
            text = Path(self.exp_dir, "results/greedy/first-pass.json").read_bytes()
            return "LG" if json.loads(text).get("head") == "transducer" else "HLG"
        except FileNotFoundError:
            return "HLG"

    def _build_decode_command(self) -> list[str]:
        """Returns the part of ``lwrnnlm decode`` that all first passes share."""
        command = ["lwrnnlm", "decode", "--lang-dir", self.lang_dir]
        if self.acoustic_model:
            command += ["--acoustic-model", self.acoustic_model]
            command += ["--cache-dir", f"{self.exp_dir}/acoustic"]
            if self.device:
                command += ["--device", self.device]
        if self.metric == "cer":
            command += ["--unit", "char"]
        command += self.decode_options.split()
        return command + repeat_option("--speech", map("=".join, self.speech_sets))

    def prepare_decoding(self) -> None:
        """Builds the lang directory and decodes greedily, which needs no LM."""
        decode_command = self._build_decode_command()
        command = ["lwrnnlm", "lang", "--words", self.words_path]
        command += self.lang_options.split()
        if self.tokens:
            command += ["--tokens", self.tokens]
        elif self.acoustic_model:
            command += ["--acoustic-model", self.acoustic_model]
        if self.bpe_model:
            command += ["--bpe-model", self.bpe_model]
        self.runner.run(create_step(self.lang_dir, *command))
        if self.cer == "true" and self.metric != "cer":
            decode_command += ["--unit", "char"]
        if self.speech_sets:
            output = f"{self.results_dir}/greedy"
            decode_command += ["--greedy", "--out-dir", output]
            self.runner.run(Step(output, decode_command))

    def mix_and_prune(self) -> None:
        """Stage 6: also prunes each n-gram, and mixes each rescored system's models."""
        super().mix_and_prune()
        self.runner.run_parallel(
            create_step(
                self._get_pruned_path(system),
                *("lwrnnlm", "prune", f"{self.lm_dir}/{system}"),
                *("--max-ngrams", self.max_ngrams),
            )
            for system in self.first_pass_systems
        )
        self.runner.run_parallel(
            self.create_mix_step(
                self._get_pruned_path(system),
                self._list_member_paths(system),
                *("--scoring", self.scoring),
            )
            for system in self.nbest_systems
        )

    def compute_perplexities(self) -> None:
        """Stage 7: writes ``ppl.json`` for each system and set."""
        results_dir, sets = self.results_dir, self.list_sets()
        steps = []
        for system in [*self.first_pass_systems, *self.nbest_systems]:
            for name, path in sets:
                command = ["lwrnnlm", "ppl", self._get_pruned_path(system)]
                command += ["--text", path, "--scoring", self.scoring, "--json"]
                output = f"{results_dir}/{system}/{name}/ppl.json"
                steps.append(Step(output, command, captures_stdout=True))
        self.runner.run_parallel(steps)
        for system in self.lattice_systems:
            source = Path(results_dir, system.removesuffix(_LATTICE_SUFFIX))
            for name, _ in sets:
                self.runner.write_output(
                    f"{results_dir}/{system}/{name}/ppl.json",
                    (source / name / "ppl.json").read_bytes(),
                )

    def compile_graphs(self) -> None:
        """Stage 8: compiles each n-gram into a decoding graph."""
        self.prepare_decoding()
        if self.speech_sets:
            systems, options = self.first_pass_systems, []
            graph_type = self._read_graph_type()
        else:
            # The graph is for an external decoder, which prints its output labels.
            systems, options = [self.format_ngram_name("ALL")], ["--closed-vocabulary"]
            graph_type = "LG"
        self.runner.run_parallel(
            create_step(
                f"{self.exp_dir}/graphs/{system}/{graph_type}.pt",
                *("lwrnnlm", "compile", self._get_pruned_path(system)),
                *("--lang-dir", self.lang_dir, "--graph", graph_type, *options),
            )
            for system in systems
        )

    def decode_first_pass(self) -> None:
        """Stage 9: decodes with each graph, and keeps the lattices to be rescored."""
        if not self.speech_sets:
            log_event("There is no speech to decode.")
            return
        self.prepare_decoding()
        rescored_ngrams = {system.partition("+")[0] for system in self.nbest_systems}
        for system in self.first_pass_systems:
            graph = f"{self.exp_dir}/graphs/{system}/{self._read_graph_type()}.pt"
            command = self._build_decode_command()
            command += ["--graph", graph, "--tune-on", self.dev_name]
            if system not in rescored_ngrams:
                command.append("--no-lattices")
            output_directory = f"{self.results_dir}/{system}"
            command += ["--out-dir", output_directory]
            self.runner.run(
                Step(f"{output_directory}/{self.dev_name}/hyp.txt", command)
            )

    def _extract_nbest_lists(self, ngram: str) -> dict[str, str]:
        """Writes N-best lists of the first pass of ``ngram``; returns them by set."""
        directory = f"{self.exp_dir}/nbest"
        if ngram != self.format_ngram_name("ALL"):
            directory += f"/{ngram}"
        paths = {name: f"{directory}/{name}.jsonl.gz" for name, _ in self.speech_sets}
        self.runner.run_parallel(
            create_step(
                path,
                *(
                    "lwrnnlm",
                    "nbest",
                    "--lattices",
                    f"{self.results_dir}/{ngram}/{name}",
                ),
                *("--num-paths", self.num_paths),
            )
            for name, path in paths.items()
        )
        return paths

    def _rescore_system(self, system: str, unigram_path: str) -> None:
        ngram = system.partition("+")[0]
        if system.endswith(_LATTICE_SUFFIX):
            directory = f"{self.results_dir}/{ngram}"
            paths = {name: f"{directory}/{name}" for name, _ in self.speech_sets}
            command = ["lwrnnlm", "rescore-lattices", "--tune-on", paths[self.dev_name]]
            command += ["--tokens", f"{self.lang_dir}/tokens.txt"]
            command += repeat_option("--lattices", map("=".join, paths.items()))
        else:
            paths = self._extract_nbest_lists(ngram)
            command = ["lwrnnlm", "rescore", "--tune-on", paths[self.dev_name]]
            command += repeat_option("--nbest", map("=".join, paths.items()))
        command += [f"--lm={path}" for path in self._list_member_paths(system)]
        command += ["--subtract-lm", unigram_path, "--scoring", self.scoring]
        # With --keep-all, a row uses every model that it names, however small the gain.
        command += ["--metric", self.metric, "--keep-all"]
        output_directory = f"{self.results_dir}/{system}"
        command += ["--cache-dir", f"{self.exp_dir}/nbest/scores"]
        command += ["--out-dir", output_directory]
        self.runner.run(Step(f"{output_directory}/weights.json", command))

    def rescore_systems(self) -> None:
        """Stage 10: rescores N-best lists and lattices."""
        if not self.speech_sets:
            log_event("There is no speech to rescore.")
            return
        # The acoustic model has learned a unigram prior, which would count twice.
        unigram_path = f"{self.lm_dir}/unigram"
        command = ["lwrnnlm", "train", "ngram", *self.text_arguments, "--order", "1"]
        self.runner.run(create_step(unigram_path, *command))
        for system in [*self.nbest_systems, *self.lattice_systems]:
            self._rescore_system(system, unigram_path)

    def write_report(self) -> None:
        """Stage 11: writes the tables, the HTML report and the costs of the stages."""
        systems = [*self.first_pass_systems, *self.nbest_systems, *self.lattice_systems]
        notes = [
            self.note,
            f"Each n-gram has at most {self.max_ngrams} entries.",
            "Sentences are scored independently; "
            f"LW and LRN by {self.scoring} scoring.",
        ]
        options = []
        if self.speech_sets:
            systems.insert(0, "greedy")
            notes.append(
                "greedy is the acoustic model alone. The n-grams decode through "
                f"{self._read_graph_type()}, the other rows rescore their n-gram's "
                f"{self.num_paths}-best lists"
                f"{' or lattices' if self.lattice_systems else ''}, and all weights "
                f"are tuned for {self.metric.upper()} on {self.dev_name}."
            )
            options += ["--train-text", self.train_path]
            if self.cer == "true":
                options.append("--cer")
                notes.append("Only CER is independent of the word segmentation.")
        report_dir = f"{self.exp_dir}/report"
        command = ["lwrnnlm", "report", "--results", self.results_dir]
        command += [f"--system={system}" for system in systems]
        command += [f"--set={name}" for name, _ in self.list_sets()]
        command += ["--baseline", self.format_ngram_name("MKN"), "--title", self.title]
        command += [f"--note={note}" for note in notes]
        self.runner.run_command([*command, *options, "--out-dir", report_dir])
        titles = [stage.title for stage in self.list_stages()]
        table = format_cost_table(f"{self.exp_dir}/{COST_FILE}", titles)
        remove_cost_table(Path(report_dir, "costs.md"))
        self.runner.write_output(f"{report_dir}/costs.md", table.encode())
        log_event(f"The full report is {report_dir}/report.html")
