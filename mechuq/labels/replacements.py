"""Words that an answer puts in place of a reference's, as Michael Jackson does for Michael Jordan."""

from collections.abc import Iterator

from mechuq.labels.question import Question
from mechuq.labels.vocabulary import KINDS, OPPOSITES, TITLES, UNITS
from mechuq.labels.words import Word, Words

Run = dict[int, int]  # a position in the answer -> the position of the same word in the reference


def replacements(run: Run, answer: Words, reference: Words, question: Question) -> Iterator[tuple[Word, Word]]:
    """Each word beside the run that stands where one of the reference's is missing, with that word."""
    missing = [word for index, word in enumerate(reference) if index not in run.values()]
    for position, index in run.items():
        for step in (-1, 1):
            beside, expected = _neighbours(answer, reference, position, index, step)
            if beside is None or expected is None or beside in run or expected in run.values():
                continue
            word, absent = answer[beside], reference[expected]
            is_last_noun = step > 0 and expected == index + 1 and len(run) >= 2 and absent.written.islower()
            if is_last_noun and absent.stem not in UNITS and absent.is_joined:
                continue  # "a virtual reality world" for "a virtual reality simulator"
            is_variant = any(_is_variant(word, other) for other in missing)
            if (
                not is_variant
                and (word.is_capital or not question.has(word))
                and _is_rival(word, absent, answer[position])
            ):
                yield word, absent


def are_opposed(word: Word, other: Word) -> bool:
    """Whether two words can be no synonyms: names, numbers, units, red and white, or monoxide and dioxide."""
    is_name_or_amount = other.is_capital or other.value is not None or other.stem in UNITS
    rhymes = word.text[-3:] == other.text[-3:] and not word.text.endswith(("ing", "ion"))
    return is_name_or_amount or rhymes or {word.text, other.text} <= OPPOSITES


def _neighbours(answer: Words, reference: Words, position: int, index: int, step: int) -> tuple[int | None, int | None]:
    """The next word in each, past the small words that both have there."""
    beside, expected = position + step, index + step
    while 0 <= expected < len(reference) and reference[expected].is_function_word:
        if 0 <= beside < len(answer) and answer[beside].text == reference[expected].text:
            beside += step
        expected += step
    if not (0 <= beside < len(answer) and 0 <= expected < len(reference)):
        return None, None
    follower = answer[max(beside, beside - step)]
    is_parted = not follower.is_joined and reference[max(expected, expected - step)].is_joined
    return (None, None) if is_parted or follower.opens_sentence else (beside, expected)


def _is_rival(word: Word, absent: Word, neighbour: Word) -> bool:
    if word.is_function_word:
        return False
    if word.text in TITLES or absent.text in TITLES:  # Franklin Roosevelt is President Roosevelt
        return absent.text in TITLES and word.text in TITLES | KINDS
    if absent.value is not None or word.value is not None:
        return word.value is not None and word.gap == " "
    if absent.is_capital:
        return word.is_capital or not neighbour.is_capital
    if neighbour.value is not None:
        return word.stem in UNITS or word.text.endswith("s")
    return True


def _is_variant(word: Word, other: Word) -> bool:
    """An initial, a short form or another spelling: J. and Jo for Joanne, Dave for David."""
    if word.value is not None or other.value is not None or other.is_function_word:
        return False
    return other.is_capital and (word.text.startswith(other.text[:3]) or other.text.startswith(word.text[:3]))
