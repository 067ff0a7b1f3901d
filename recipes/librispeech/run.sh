#!/usr/bin/env bash
# The paper's Table 2 on English speech.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
# shellcheck source=local/stages.sh
source "$here/../../local/stages.sh"

preset=small exp_dir='' corpus_dir='' lm_text='' valid_text='' dev='' test=()
acoustic_model='' tokens='' bpe_model='' train_words='' vocab_size=''

help_message="Trains all the models, decodes with each, and prints perplexity and WER.

  run.sh --corpus-dir LibriSpeech
  run.sh --lm-text TEXT --dev DIR --test DIR [--test DIR ...] --tokens FILE

  --corpus-dir DIR     LibriSpeech. Its transcripts, dev-clean, test-clean and
                       test-other stand in for --lm-text, --dev and --test.
  --lm-text FILE       Training text, a sentence a line. It may be compressed.
  --valid-text FILE    Validation text. Default: the transcripts of --dev.
  --dev DIR            A Kaldi-style folder or lhotse cuts, to tune decoding on.
  --test DIR           Likewise, to test on. Repeat it for more sets.
  --acoustic-model M   An ONNX, TorchScript or Hugging Face model. Default: each folder's
                       logprobs.npz, or else facebook/wav2vec2-base-960h.
  --tokens FILE        The tokens.txt of an ONNX or TorchScript model, or of logprobs.npz.
                       Default: the one in the folder above --dev.
  --bpe-model FILE     The acoustic model's sentencepiece model, if it has one.
  --preset NAME        small (1M words of the text) or full (all of it).
  --train-words N      How much of the text to train on; 0 is all.
  --vocab-size N       The most words in the vocabulary.
$speech_help

$stage_help"
parse_options "$@"

case $preset in
  small)
    preset train_words=1000000 sampled_words=20000000 max_ngrams=1200000 num_paths=100 \
      rnn_options="--epochs 8"
    ;;
  full)
    job_megabytes=3600
    preset train_words=0 sampled_words=100000000 max_ngrams=5000000 num_paths=1000 \
      rnn_options="--hidden-size 512 --dropout 0.15 --weight-decay 1 --epochs 5" \
      rnn_instances=1 lw_instances=4 lw_sweeps=5 lrn_instances=1 plain_epochs=3 \
      lrn_options="--tuning-epochs 1"
    ;;
  *) die "--preset is small or full, not '$preset'." ;;
esac
preset exp_dir="$here/exp/$preset" order=3 vocab_size=200000 scoring=marginal \
  lw_instances=10 lw_sweeps=8 rnn_instances=2 lrn_instances=2

for path in "$corpus_dir" "$lm_text" "$valid_text" "$dev" "${test[@]}" "$tokens" "$bpe_model"; do
  [[ -z $path || -e $path ]] || die "$path does not exist. Check the path."
done
if [[ -n $corpus_dir ]]; then
  manifests=$exp_dir/manifests
  preset lm_text="$manifests/train.txt" dev="$manifests/dev-clean.jsonl.gz"
  ((${#test[@]})) || test=("$manifests"/test-{clean,other}.jsonl.gz)
elif [[ -z $lm_text || -z $dev ]] || ((${#test[@]} == 0)); then
  die "give --corpus-dir, or else --lm-text, --dev and --test. See --help."
fi
if [[ -z $acoustic_model && -f $dev/logprobs.npz ]]; then
  preset tokens="$dev/../tokens.txt"
  [[ -f $tokens ]] || die "give --tokens, to name the columns of logprobs.npz."
else
  preset acoustic_model=facebook/wav2vec2-base-960h
fi

sets=()
for path in "$dev" "${test[@]}"; do
  name=$(basename "$path")
  sets+=("${name%%.jsonl*}=$path")
done

begin speech decodes
if at_stage 0 "data"; then
  if [[ -n $corpus_dir ]]; then
    step "$manifests" helper prepare_librispeech "$corpus_dir" --out "$manifests"
  fi
  step "$exp_dir/data" helper prepare_text "$lm_text" "${valid_text:-$dev}" \
    --train-words "$train_words" --vocab-size "$vocab_size" --out "$exp_dir/data"
fi
model_stages
speech_stages "Perplexity and WER, $preset preset" \
  "The acoustic scores are from ${acoustic_model:-the stored log-probabilities}." "${sets[@]}"
