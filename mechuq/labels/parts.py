"""Where does an answer mention enough of a reference, and put nothing else in place of the rest?

"Shakespeare" will do for William Shakespeare, and "the Pacific" for the Pacific Ocean.
"Michael Jackson" will not do for Michael Jordan, nor "Henry" for Henry VI.
"""

from collections import defaultdict
from collections.abc import Iterator

from mechuq.labels.denial import REACH
from mechuq.labels.question import Question
from mechuq.labels.replacements import Run, are_opposed, replacements
from mechuq.labels.vocabulary import COMMON_OPENINGS, DISTINCTIONS, KINDS, NEGATIONS, TITLES
from mechuq.labels.words import Span, Word, Words

EXPLANATION = 14  # words, from which an answer is taken to explain rather than to name


def partial_mentions(answer: Words, reference: Words, question: Question) -> Iterator[Span]:
    """The reference's words in another order, with others between them, or with some left out."""
    # Words that repeat the question earn nothing.
    keys = [index for index, word in enumerate(reference) if not (word.is_function_word or question.has(word))]
    telling = [index for index in keys if _is_telling(reference[index]) or _is_essential(reference, index)]
    if not telling:
        return
    runs = [run for run in _runs(answer, reference) if not set(run.values()).isdisjoint(telling)]
    found = {index for run in runs for index in run.values()}
    is_paraphrased = _is_paraphrased(answer, reference, keys, found)
    for run in runs:
        if is_paraphrased or (
            _is_enough(run, reference, keys, telling) and not _is_common_word(run, answer, reference)
        ):
            swaps = replacements(run, answer, reference, question)
            if all(is_paraphrased and not are_opposed(*swap) for swap in swaps):
                yield Span(min(run), max(run) + 1)


def _runs(answer: Words, reference: Words) -> Iterator[Run]:
    """The reference's words that stand together, with at most one other word between two of them."""
    places = defaultdict(list)
    for index, word in enumerate(reference):
        if not word.is_function_word:
            places[word.meaning].append(index)
    run: Run = {}
    strangers = last = 0
    for position, word in enumerate(answer):
        indices = [] if word.is_function_word and len(answer) > 1 else places.get(word.meaning, [])
        unused = [index for index in indices if index not in run.values()]
        strangers += not indices and not word.is_function_word
        if run and (word.opens_sentence or strangers > 1 or position > last + 4 or (indices and not unused)):
            yield run
            run, unused = {}, indices
        if unused:
            run[position], strangers, last = unused[0], 0, position
    if run:
        yield run


def _is_telling(word: Word) -> bool:
    """Titles, initials and words such as Ocean do not tell one name from another."""
    return word.text not in TITLES and word.text not in KINDS and len(word.text) > 1


def _is_essential(reference: Words, index: int) -> bool:
    """A number, a negation, the North of North Korea, or the C of vitamin C."""
    word = reference[index]
    is_label = len(word.text) == 1 and index == len(reference) - 1
    is_code = any(map(str.isdigit, word.text))
    is_distinction = word.is_capital and word.text in DISTINCTIONS
    return word.value is not None or word.text in NEGATIONS or is_label or is_code or is_distinction


def _is_paraphrased(answer: Words, reference: Words, keys: list[int], found: set[int]) -> bool:
    """An explanation may put a description, unlike a name, in its own words. Half of them must be left, anywhere."""
    is_description = sum(word.written.islower() and not word.is_function_word for word in reference) >= 2
    missing = [index for index in keys if index not in found]
    if not is_description or any(_is_essential(reference, index) for index in missing):
        return False
    return len(answer) >= EXPLANATION and 2 * len(missing) <= len(keys)


def _is_enough(run: Run, reference: Words, keys: list[int], telling: list[int]) -> bool:
    numbers = [index for index in run.values() if reference[index].value is not None]
    missing = [index for index in keys if index not in run.values()]
    told = [index for index in telling if index in run.values()]
    if numbers != sorted(numbers):
        return False
    if essential := [index for index in missing if _is_essential(reference, index)]:
        return len(run) >= 3 and missing == essential and all(reference[index].is_year for index in essential)
    if numbers:  # 88 will do for "88 keys", but 8 will not for Henry VIII
        names = [index for index in missing if reference[index].is_capital and index in telling]
        return not names or len(told) > len(numbers)
    if len(told) == 1 and len(telling) > 1:
        return _stands_alone(reference, told[0], telling)
    return 2 * len(told) >= len(telling)


def _is_common_word(run: Run, answer: Words, reference: Words) -> bool:
    """Neither "waters" nor "Water" is the surname of Muddy Waters."""
    position, index = next(iter(run.items()))
    word, name = answer[position], reference[index]
    is_common_noun = not word.is_capital and any(other.is_capital for other in answer[1:REACH])
    return len(run) == 1 and name.is_capital and not name.opens_sentence and (word.text != name.text or is_common_noun)


def _stands_alone(reference: Words, index: int, telling: list[int]) -> bool:
    """Whether one word of several will do: a surname, a rare first name, or the town of "Austin, Texas"."""
    word = reference[index]
    if not word.is_capital:
        is_compound = index == 0 and len(reference) == 2  # carbon is not carbon dioxide
        return len(telling) == 2 and not is_compound
    if index == telling[-1]:
        return len(telling) <= 3
    following = reference[index + 1]
    is_first_part = not following.is_joined or following.is_function_word
    is_rare = len(word.text) >= 5 and word.text not in COMMON_OPENINGS
    return index == telling[0] and (is_first_part or (is_rare and len(telling) == 2))
