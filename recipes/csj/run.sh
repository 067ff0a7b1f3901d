#!/usr/bin/env bash
# The paper's Table 2 on the Corpus of Spontaneous Japanese.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
# shellcheck source=local/stages.sh
source "$here/../../local/stages.sh"

corpus_dir='' manifest_dir='' lm_text='' valid_set='' stand_in=false test=()
preset='' exp_dir='' transcript_mode=disfluent eval_sets='' encoding=utf-8
acoustic_model='' tokens='' bpe_model='' head='' cer=true
vocab_size='' train_words='' valid_utterances='' stand_in_size='' stand_in_format=''

needs="Give one of these:
  --corpus-dir DIR     CSJ's USB edition, which holds MORPH/SDB and, for decoding, WAV.
                       NINJAL licenses it (https://clrd.ninjal.ac.jp/csj/en/); it
                       cannot be downloaded.
  --manifest-dir DIR   What icefall made of CSJ: data/manifests, or the fbank folder.
  --lm-text FILE       Other Japanese text, a sentence a line, with --valid-set.
  --stand-in true      A miniature in CSJ's layout, with model-written text, synthetic
                       speech and a small acoustic model. Its figures are not CSJ's."

help_message="Trains all the models, decodes with each, and prints perplexity, WER and CER.

  run.sh --corpus-dir CSJ --acoustic-model exp/encoder.onnx --tokens lang_char/tokens.txt

$needs

  --preset NAME        best (ours, the default), paper (its settings), or for the
                       stand-in small (its default) or tiny.
  --transcript-mode M  disfluent (the default) or fluent, as the acoustic model is.
  --eval-sets LIST     Of eval1, eval2, eval3 and excluded. Default: the first three.
  --valid-utterances N How many of CSJ's valid set to tune on; 0 is all.
  --test [NAME=]PATH   An out-of-domain set: lhotse manifest, Kaldi-style folder or
                       text. Repeat it for more. It is cut into the training's words.
  --valid-set PATH     Likewise, the validation set of --lm-text.
  --encoding NAME      Of --lm-text, --valid-set and --test. Default: utf-8.
  --vocab-size N       The most words in the vocabulary.
  --train-words N      How much of the text to train on; 0 is all.
  --acoustic-model M   icefall's ONNX export (encoder*.onnx, a CTC model, or their
                       directory), TorchScript, or a Hugging Face CTC model. Without
                       one: models, a graph and perplexities, from the text alone.
  --tokens FILE        The tokens.txt of an ONNX or TorchScript model.
  --bpe-model FILE     The acoustic model's sentencepiece model, if it has one.
  --head NAME          ctc or transducer, for a model that has both.
  --stand-in-size N    Sentences for each of the stand-in's training speakers.
  --stand-in-format F  onnx (the default) or torchscript, for its acoustic model.

$stage_help
$speech_help"
parse_options "$@"

check_choice --stand-in "$stand_in" true false
check_choice --transcript-mode "$transcript_mode" disfluent fluent
case ${corpus_dir:+1}${manifest_dir:+1}${lm_text:+1}${stand_in/false/} in
  true) preset preset=small exp_dir="$here/exp/stand-in" head=transducer stand_in_format=onnx ;;
  1) preset preset=best ;;
  *) die "this recipe needs exactly one source of text. $needs" ;;
esac
if [[ $stand_in == true ]]; then
  check_choice --stand-in-format "$stand_in_format" onnx torchscript
else
  job_megabytes=3600
  [[ -z $stand_in_size$stand_in_format ]] ||
    die "--stand-in-size and --stand-in-format need --stand-in true."
  [[ -n $acoustic_model || -z $head$decode_options ]] ||
    die "--head and --decode-options need an --acoustic-model."
fi
[[ -z $lm_text || $eval_sets$valid_utterances$transcript_mode == disfluent ]] ||
  die "--eval-sets, --valid-utterances and --transcript-mode have no effect with --lm-text."
[[ $encoding == utf-8 || -n $lm_text${test[*]} ]] ||
  die "--encoding has no effect without --lm-text or --test. CSJ itself is Shift-JIS."

case $preset in
  paper)
    preset rnn_instances=1 lrn_instances=10 scoring=viterbi sampled_words=200000000 \
      rnn_options="--architecture elman --no-tied --dropout 0 --hidden-size 500 --classes 500" \
      lrn_options=--no-warm-start approximate_options="--method sample"
    ;;
  best)
    preset rnn_instances=2 lrn_instances=2 sampled_words=100000000 \
      rnn_options="--hidden-size 512 --dropout 0.1 --epochs 4" lrn_options="--tuning-epochs 1"
    ;;
  small)
    preset rnn_instances=1 lrn_instances=2 lw_instances=4 sampled_words=300000 \
      rnn_options="--hidden-size 64" num_paths=100
    ;;
  tiny)
    preset rnn_instances=1 lrn_instances=1 lw_instances=2 lw_sweeps=2 sampled_words=20000 \
      rnn_options="--hidden-size 32 --epochs 4" num_paths=10 stand_in_size=60 \
      eval_sets=eval1 table=short
    ;;
  *) die "--preset is best, paper, small or tiny, not '$preset'." ;;
esac
preset exp_dir="$here/exp/$preset-$transcript_mode" order=3 vocab_size=80000 train_words=0 \
  lw_instances=10 lw_sweeps=8 scoring=marginal max_ngrams=5000000 num_paths=1000 \
  valid_utterances=1000 eval_sets="eval1 eval2 eval3" lattice_rescoring=true \
  stand_in_size=300 metric=cer
check_speech_settings
decode_options+=${head:+ --head $head}

# Steps know a path by its slash.
for name in corpus_dir manifest_dir lm_text valid_set tokens bpe_model; do
  [[ -z ${!name} || -e ${!name} ]] || die "${!name} does not exist. Check the path."
  [[ -z ${!name} ]] || printf -v "$name" %s "$(realpath -s -- "${!name}")"
done
[[ ${lm_text:+1} == "${valid_set:+1}" ]] || die "--lm-text and --valid-set go together."
if [[ -e $acoustic_model ]]; then
  acoustic_model=$(realpath -s -- "$acoustic_model")
  [[ -f $acoustic_model/preprocessor_config.json || -f $acoustic_model/vocab.json || -n $tokens ]] ||
    die "give --tokens, such as icefall's data/lang_char/tokens.txt."
elif [[ $acoustic_model == *.@(pt|onnx) ]]; then
  die "$acoustic_model does not exist. Check the path."
fi

# The sets of CSJ itself, and those that are to be cut into words.
own=() others=() names=(valid)
if [[ -n $lm_text ]]; then
  others=("valid=$valid_set")
else
  read -ra own <<<"valid $eval_sets"
  for name in "${own[@]:1}"; do check_choice --eval-sets "$name" eval{1,2,3} excluded; done
  names=("${own[@]}")
fi
for item in "${test[@]}"; do
  name=${item%%=*} path=${item#*=}
  [[ ! -e $item ]] || { path=$item && name=$(basename -- "$item") && name=${name%%.*}; }
  [[ -e $path ]] || die "$path does not exist. Check the path."
  [[ -n $name && $name != */* && " ${names[*]} " != *" $name "* ]] ||
    die "'$name' cannot name one more set. Give $path another name, as NAME=PATH."
  others+=("$name=$(realpath -s -- "$path")") names+=("$name")
done

extras=speech,japanese
title="CSJ, $transcript_mode transcripts, $preset preset"
note="Words are CSJ's short units, in utterances joined as icefall joins them."
if [[ $stand_in == true ]]; then
  [[ -z $acoustic_model$tokens ]] || die "the stand-in trains its own acoustic model."
  made=$exp_dir/stand-in/data
  corpus_dir=$made/CSJ others+=("shop=$made/shop") names+=(shop)
  acoustic_model=$exp_dir/stand-in/$stand_in_format
  tokens=$acoustic_model/tokens.txt extras+=,onnx
  [[ $stand_in_format == onnx ]] || acoustic_model+=/cpu_jit.pt
  title="A stand-in, not CSJ"
  note="These are not CSJ's figures. The text is model-written and the speech is \
synthetic tones, so they show only that the stages work."
elif [[ -n $lm_text ]]; then
  title="$(basename "$lm_text"), $preset preset"
  note="These are not CSJ's figures. Words are UniDic's short units, without punctuation."
fi

# lhotse writes files in the locale's encoding, and draws a bar for each part.
export PYTHONUTF8=1 TQDM_DELAY=5
begin "$extras" ${acoustic_model:+decodes}
prepared=$exp_dir/text
if at_stage 0 "data"; then
  if [[ $stand_in == true ]]; then
    step "$made" helper csj_stand_in --sentences "$stand_in_size" --out "$made"
  fi
  if [[ -n $corpus_dir ]]; then
    manifest_dir=$exp_dir/manifests
    step "$manifest_dir" helper csj_manifests "$corpus_dir" --out "$manifest_dir"
  fi
  if [[ $stand_in == true ]]; then
    side_step "${tokens%/*}" helper csj_stand_in_model "$manifest_dir" \
      --mode "$transcript_mode" --steps $((5 * stand_in_size)) \
      --model-format "$stand_in_format" --out "${tokens%/*}"
  fi
  if [[ -n $lm_text ]]; then
    more=()
    side_step "$prepared" helper csj_segment "train=$lm_text" --encoding "$encoding" --out "$prepared"
  else
    more=(--like "$prepared/train.txt")
    side_step "$prepared" helper csj_sets "$manifest_dir" --mode "$transcript_mode" \
      --valid-utterances "$valid_utterances" --out "$prepared"
  fi
  wait_for_steps 0
  if ((${#others[@]})); then
    step "$exp_dir/sets" helper csj_segment "${others[@]}" "${more[@]}" \
      --encoding "$encoding" --out "$exp_dir/sets"
  fi
fi

sets=() has_audio=true
for name in "${own[@]}"; do
  sets+=("$name=$prepared/$name.jsonl.gz")
  [[ ! -e $prepared/$name.missing ]] || has_audio=false
done
for name in "${others[@]%%=*}"; do
  for path in "$exp_dir/sets/$name"{.txt,.jsonl.gz,}; do [[ ! -e $path ]] || break; done
  [[ -e $path ]] || die "the set $name is not prepared. Run stage 0 first."
  sets+=("$name=$path")
done

if at_stage 0 "data" 2>/dev/null; then
  step "$exp_dir/data" helper prepare_text "$prepared/train.txt" "${sets[0]#*=}" \
    --train-words "$train_words" --vocab-size "$vocab_size" --out "$exp_dir/data"
  # A fault in the acoustic model or the audio should show before the training. Stages
  # 1 to 7 read no audio.
  if [[ $has_audio == true ]] || ((stop_stage >= 8)); then prepare_decoding "${sets[@]}"; fi
fi
model_stages
speech_stages "$title" "$note" "${sets[@]}"
