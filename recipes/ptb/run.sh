#!/usr/bin/env bash
# The paper's Table 1: perplexities on Penn Treebank.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
# shellcheck source=local/stages.sh
source "$here/../../local/stages.sh"

preset=best exp_dir='' other_text=''

help_message="Trains all the models on Penn Treebank, and prints their perplexities beside the
paper's. It needs neither k2 nor speech. Its last stage, 8, is its own: a feed-forward
and a factorised model, each beside an n-gram of its order.

  --preset NAME        paper (its settings) or best (ours).
  --other-text FILE    Out-of-domain English text to score as well.

$stage_help"
parse_options "$@"

case $preset in
  paper)
    preset rnn_instances=10 lrn_instances=10 scoring=viterbi \
      rnn_options="--architecture elman --hidden-size 200 --no-tied --dropout 0 --epochs 4" \
      lrn_options=--no-warm-start approximate_options="--method sample"
    ;;
  best)
    preset rnn_instances=3 lrn_instances=2 scoring=marginal max_ngrams=100000000 \
      rnn_options="--hidden-size 384 --dropout 0.35 --epochs 12"
    ;;
  *) die "--preset is paper or best, not '$preset'." ;;
esac
preset exp_dir="$here/exp/$preset" order=5 lw_instances=10 lw_sweeps=8 \
  sampled_words=200000000
[[ -z $other_text || -e $other_text ]] || die "$other_text does not exist. Check the path."

begin ptb
ptb=$exp_dir/ptb
if at_stage 0 "data"; then
  step "$ptb" helper prepare_ptb ${other_text:+--other "$other_text"} --out "$ptb"
  step "$exp_dir/data" helper prepare_text "$ptb"/{train,valid}.txt --out "$exp_dir/data"
fi
model_stages
if [[ -n $max_ngrams ]] && at_stage 6 "pruning"; then
  step "$lm/ALL$g.arpa" lwrnnlm prune "$lm/ALL$g" --max-ngrams "$max_ngrams" \
    --out "$lm/ALL$g.arpa"
  step "$lm/pruned" lwrnnlm prune "$lm/ALL$g" --like "$lm/MKN$g" --out "$lm/pruned"
fi
if at_stage 7 "perplexity"; then
  step "$exp_dir/table.md" printing --out "$exp_dir/table.md" \
    helper ptb_table --lm-dir "$lm" --text-dir "$ptb" --order "$order" --scoring "$scoring"
  cat "$exp_dir/table.md"
fi
if at_stage 8 "feed-forward and factorised models"; then
  text=(--text "$exp_dir/data/train.txt" --vocab "$exp_dir/data/words.txt")
  side_step "$lm/FF$g" lwrnnlm train feedforward "${text[@]}" --valid "$valid" \
    --order "$order" --hidden-size 384 --dropout 0.3 --out "$lm/FF$g"
  side_step "$lm/MF2g" lwrnnlm train factorised "${text[@]}" --valid "$valid" \
    --out "$lm/MF2g"
  side_step "$lm/KN2g" lwrnnlm train ngram "${text[@]}" --order 2 --out "$lm/KN2g"
  wait_for_steps 0
  step "$exp_dir/windows.md" printing --out "$exp_dir/windows.md" helper ptb_table \
    --lm-dir "$lm" --text-dir "$ptb" \
    --row={KN2g,MF2g,KN2g+MF2g,"MKN$g","FF$g","MKN$g+FF$g"}
  cat "$exp_dir/windows.md"
fi
