"""Finding the utterances that an evaluation set shares with the tuning set."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from lwrnnlm_plugin.core.errors import format_names
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.hypotheses.nbest import NBestLists
from lwrnnlm_plugin.metrics.coverage import count_words

# Shorter texts recur by chance, even with an equal id or an equal score.
_MIN_WORDS = 5


def _find_equal_ids(dev: NBestLists, lists: NBestLists) -> tuple[dict[str, str], int]:
    """Returns the texts of shared ids that agree, and the number of shared ids."""
    dev_texts, texts = (
        data_set.transcripts(data_set.offsets[:-1]) for data_set in (dev, lists)
    )
    shared_ids, matches = texts.keys() & dev_texts.keys(), {}
    for utterance_id in shared_ids:
        if texts[utterance_id] == dev_texts[utterance_id]:
            matches[utterance_id] = texts[utterance_id]
        if utterance_id in lists.refs and utterance_id in dev.refs:
            reference = lists.refs[utterance_id]
            if reference.split() == dev.refs[utterance_id].split():
                matches[utterance_id] = reference
    return matches, len(shared_ids)


def _get_top_hypotheses(lists: NBestLists) -> dict[str, tuple[str, float]]:
    """Returns the text and score of each first hypothesis that has a score."""
    texts, scores = lists.transcripts(lists.offsets[:-1]), lists.score
    pairs = zip(texts.items(), scores[lists.offsets[:-1]].tolist(), strict=True)
    return {
        utterance_id: (text, score)
        for (utterance_id, text), score in pairs
        if text and score
    }


def _find_shared_ids(dev: NBestLists, lists: NBestLists) -> set[str]:
    matches, shared_id_count = _find_equal_ids(dev, lists)
    # If most shared ids agree, then both sets use one naming of the utterances.
    shared = {
        utterance_id
        for utterance_id, text in matches.items()
        if 2 * len(matches) > shared_id_count or count_words(text) >= _MIN_WORDS
    }
    dev_best, best = _get_top_hypotheses(dev), _get_top_hypotheses(lists)
    dev_values = set(dev_best.values())
    copies = {
        utterance_id: hypothesis[0]
        for utterance_id, hypothesis in best.items()
        if hypothesis in dev_values
    }
    # A text that many utterances have will also recur with one of its scores.
    frequencies = Counter(text for text, _ in dev_best.values())
    distinctive = {
        utterance_id
        for utterance_id, text in copies.items()
        if frequencies[text] == 1 and count_words(text) >= _MIN_WORDS
    }
    is_copy = distinctive and 2 * len(copies) > min(len(dev_best), len(best))
    return shared.union(copies if is_copy else distinctive)


def check_overlap(dev: NBestLists, sets: Mapping[str, NBestLists]) -> dict[str, int]:
    """Warns of sets that share utterances with the tuning set, and counts those.

    An utterance is shared if its id and text are equal, or if its top hypothesis and
    score are. A short text counts only if most of the other utterances agree too.
    """
    counts = {}
    for name, lists in sets.items():
        shared = list(filter(_find_shared_ids(dev, lists).__contains__, lists.ids))
        counts[name] = len(shared)
        if len(shared) == len(lists.ids) == len(dev.ids):
            log.warning("%s is the tuning set, so its error rate is optimistic.", name)
        elif shared:
            log.warning(
                "%d of the %d utterances of %s are in the tuning set (%s), so its "
                "error rate is optimistic. Report results on a set with no overlap.",
                *(len(shared), len(lists.ids), name, format_names(shared)),
            )
    return counts
