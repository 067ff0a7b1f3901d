"""Reserved ids, size limits and other constants."""

BOS = 0
EOS = 1
UNK = 2
SPECIAL_WORDS = ("<s>", "</s>", "<unk>")

EXECUTOR_VARIABLE = "LWRNNLM_EXECUTOR"
EXECUTORS = ("local", "slurm")

MAX_ORDER = 9
MAX_VOCABULARY = 10_000_000
MAX_SENTENCE_TOKENS = 10_000
MAX_LINE_CHARACTERS = 100_000_000
# Text positions and n-gram ids are int32.
MAX_ITEMS = 2**31 - 2
# Counting adds <s> to each sentence, which can double the token count.
MAX_TEXT_TOKENS = MAX_ITEMS // 2

# A label's position in a word: the whole word, or its first, inner or last part.
WHOLE, OPENS, CONTINUES, CLOSES = range(4)

# k2's label of the arcs that enter the final state.
FINAL = -1
