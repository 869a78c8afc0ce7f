"""Where does an answer mention a reference: whole, or enough of it with nothing else in place of the rest?

"Shakespeare" will do for William Shakespeare, and "the Pacific" for the Pacific Ocean.
"Michael Jackson" will not do for Michael Jordan, nor "Henry" for Henry VI. A date may have any usual spelling.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import regex

from mechuq.labels.words import (
    APPROXIMATIONS,
    ARTICLES,
    NEGATIONS,
    UNITS,
    Question,
    Span,
    Word,
    Words,
    word_set,
    words_of,
)

Run = dict[int, int]  # a position in the answer -> the position of the same word in the reference

EXPLANATION = 14  # words, from which an answer is taken to explain rather than to name
_LONG = 5  # letters, from which a word is seldom part of another by chance
_CLINGING_BEFORE = {"", "the", "of", "is", "was", "and", "by"}
_CLINGING_AFTER = {"", "the", "of", "in", "was", "and", "for", "by"}
_OPENINGS = ARTICLES | APPROXIMATIONS | {"in", "on", "at", "by", "from", "during"}
# Words that a name can go without: Queen Victoria, the Pacific Ocean.
TITLES = word_set(
    """mr mrs ms miss doctor professor sir dame lord lady king queen prince princess emperor empress pope saint
    president senator governor general admiral captain colonel lieutenant judge justice chief minister prime"""
)
KINDS = word_set(
    """ocean sea river lake mount mountain mountains island islands isle desert bay gulf strait valley city town county
    state province republic kingdom empire dynasty street avenue road park bridge stadium university college company
    corporation limited inc plc club fc band team party language war battle treaty act award prize day junior senior"""
)
# Words that start too many names to stand for one, as Galileo and Stanford can.
COMMON_OPENINGS = word_set(
    """adam albert alexander alice andrew anne anthony arthur barbara benjamin brian carlos catherine charles charlie
    chris christopher daniel david donald edward elizabeth emily francis frank frederick george harry helen henry
    isaac jacob james jennifer jimmy johann johnny joseph julia louis margaret maria marie martin matthew michael
    nicholas patrick peter philip pierre richard robert roger ronald samuel sarah simon stephen steve steven susan
    thomas victor vincent walter william
    american black british central golden grand great green little lower middle national northern eastern southern
    western royal santa united upper white"""
)
# Words that make another name of a name: West Virginia, New Mexico.
DISTINCTIONS = word_set("north south east west new")

_NAMES = "january february march april may june july august september october november december"
MONTHS = {name[:length]: number for number, name in enumerate(_NAMES.split(), 1) for length in (3, 9)} | {"sept": 9}


def forms_of(reference: str) -> Iterator[Words]:
    """The reference without what an answer need not repeat: "in the", or the note in "Mercury (planet)"."""
    texts = [regex.sub(r"(?<=\S) \([^()]*\)", "", reference)]
    texts += regex.findall(r"(?<=\S \()\p{Lu}{2,6}(?=\))", reference)  # an acronym
    if reference.islower() and " or " in reference:
        texts += reference.split(" or ")
    if "·" in reference or "・" in reference:  # the surname of a foreign name in Chinese or Japanese
        texts.append(regex.split("[·・]", reference)[-1])
    for words in map(words_of, texts):
        start = next((index for index, word in enumerate(words) if word.text not in _OPENINGS), 0)
        if words:
            yield words if all(word.is_function_word for word in words[start:]) else words[start:]


def exact_mentions(answer: Words, reference: Words) -> Iterator[Span]:
    """The reference's words in order, however they are inflected or spaced: "thigh bone" is "thighbone"."""
    meanings = [word.meaning for word in reference]
    letters = "".join(word.text for word in reference)
    for start, word in enumerate(answer):
        end = start + len(meanings)
        if word.meaning == meanings[0] and [each.meaning for each in answer[start:end]] == meanings:
            yield Span(start, end)
        elif (letters.startswith(word.text) or reference[0].text in word.text) and reference[0].value is None:
            yield from _respaced(answer, start, letters)


def _respaced(answer: Words, start: int, letters: str) -> Iterator[Span]:
    """Text copied from a page loses spaces, so a small word may cling to either end: "in themedulla oblongataof"."""
    joined = ""
    for end, word in enumerate(answer[start : start + len(letters)], start + 1):
        if end > start + 1 and (word.opens_sentence or "," in word.gap):
            return
        joined += word.text
        before, found, after = joined.partition(letters)
        if found:
            is_long = len(letters) >= _LONG and before in _CLINGING_BEFORE and after in _CLINGING_AFTER
            if is_long or (joined == letters and not any(each.is_function_word for each in answer[start:end])):
                yield Span(start, end)
            return


def adjective_mentions(answer: Words, reference: Words, question: Question) -> Iterator[Span]:
    """A name's adjective before the kind of thing that is asked for: "the African continent" for Africa."""
    if len(reference) == 1 and reference[0].is_capital and len(root := reference[0].text.rstrip("aes")) >= 3:
        adjectives = {root + ending for ending in ("an", "ean", "ian")}
        for start, (word, noun) in enumerate(pairwise(answer)):
            if word.text in adjectives and noun.is_joined and not noun.is_function_word and question.has(noun):
                yield Span(start, start + 1)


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
        if is_paraphrased or _is_enough(run, reference, keys, telling):
            replaced = _replaced(run, answer, reference, question)
            if all(is_paraphrased and not _are_opposed(*pair) for pair in replaced):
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
    if numbers != sorted(numbers) or any(_is_essential(reference, index) for index in missing):
        return False
    if numbers:  # 88 will do for "88 keys", but 8 will not for Henry VIII
        names = [index for index in missing if reference[index].is_capital and index in telling]
        return not names or len(told) > len(numbers)
    if len(told) == 1 and len(telling) > 1:
        return _stands_alone(reference, told[0], telling)
    return 2 * len(told) >= len(telling)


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


def _replaced(run: Run, answer: Words, reference: Words, question: Question) -> Iterator[tuple[Word, Word]]:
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
            is_new = word.is_capital or not question.has(word)
            if is_new and not is_variant and _is_rival(word, absent, answer[position]):
                yield word, absent


def _are_opposed(word: Word, absent: Word) -> bool:
    """Whether two words can be no synonyms: names, numbers, or monoxide and dioxide."""
    rhymes = word.text[-3:] == absent.text[-3:] and not word.text.endswith(("ing", "ion"))
    return absent.is_capital or absent.value is not None or rhymes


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
    return word.is_capital or not (absent.is_capital and neighbour.is_capital)


def _is_variant(word: Word, other: Word) -> bool:
    """An initial, a short form or another spelling: J. and Jo for Joanne, Dave for David."""
    if word.value is not None or other.value is not None or other.is_function_word:
        return False
    return other.is_capital and (word.text.startswith(other.text[:3]) or other.text.startswith(word.text[:3]))


class Date(NamedTuple):
    """A month with a day, a year or both, and the words that it takes up."""

    year: int | None
    month: int
    day: int | None
    start: int
    end: int

    def agrees_with(self, other: "Date") -> bool:
        """Whether they share a day or a year, and differ in no part that both give."""
        given = [(a, b) for a, b in zip(self[:3], other[:3], strict=True) if a is not None and b is not None]
        return len(given) > 1 and all(a == b for a, b in given)


def dates_in(words: Words) -> list[Date]:
    """04/07/1776 gives two dates, since either number may be the month."""
    dates: list[Date] = []
    for index, word in enumerate(words):
        if word.text in MONTHS:
            dates += _around_a_name(words, index)
        elif word.text in ("月", "월") and index:
            dates += _in_characters(words, index)
        elif word.value is not None:
            dates += _in_digits(words, index)
    return dates


def _whole(words: Words, index: int, lowest: int, highest: int) -> int | None:
    value = words[index].value if 0 <= index < len(words) else None
    return int(value) if value is not None and lowest <= value <= highest and value % 1 == 0 else None


def _is(words: Words, index: int, *texts: str) -> bool:
    return 0 <= index < len(words) and words[index].text in texts


def _follows(word: Word) -> bool:
    return word.gap.strip() in ("", ",", ".", "-", "/")


def _around_a_name(words: Words, index: int) -> Iterator[Date]:
    """4 July 1776, the fourth of July, July the 4th, July of 1776."""
    start, end = index, index + 1
    before = index - 2 if _is(words, index - 1, "of") else index - 1
    after = end + 1 if _is(words, end, "the") else end
    if (day := _whole(words, after, 1, 31)) and _follows(words[after]):
        end = after + 1
    elif (day := _whole(words, before, 1, 31)) and _follows(words[index]):
        start = before
    after = end + 1 if _is(words, end, "of", "in") else end
    if year := _whole(words, after, 32, 2999):
        end = after + 1
    if day or year:
        yield Date(year, MONTHS[words[index].text], day, start, end)


def _in_characters(words: Words, index: int) -> Iterator[Date]:
    """1776年7月4日."""
    year = _whole(words, index - 3, 32, 2999) if _is(words, index - 2, "年", "년") else None
    day = _whole(words, index + 1, 1, 31) if _is(words, index + 2, "日", "号", "일") else None
    if (month := _whole(words, index - 1, 1, 12)) and (day or year):
        yield Date(year, month, day, index - (3 if year else 1), index + (3 if day else 1))


def _in_digits(words: Words, index: int) -> Iterator[Date]:
    """1776-07-04, 4.7.1776, 07/04/1776."""
    parts = words[index : index + 3]
    if len(parts) < 3 or parts[1].gap not in ("-", "/", ".") or parts[1].gap != parts[2].gap:
        return
    if not all(part.written.isdecimal() for part in parts):
        return
    first, second, third = (int(part.written) for part in parts)
    readings = [(first, second, third)] if parts[0].is_year else [(third, second, first), (third, first, second)]
    for year, month, day in readings:
        if year >= 1000 and 1 <= month <= 12 and 1 <= day <= 31:
            yield Date(year, month, day, index, index + 3)


def date_mentions(answer: Words, given: list[Date], expected: list[Date], question: Question) -> Iterator[Span]:
    """A date that agrees with the reference. Its year alone will do, unless the question asks for more."""
    for date in given:
        is_too_vague = date.day is None and expected[0].day and question.says("(?:what|which|exact) (?:date|day)")
        if not is_too_vague and any(map(date.agrees_with, expected)):
            yield Span(date.start, date.end)
    year = expected[0].year
    if question.says("(?:what|which|exact) (?:date|day|month)") or any(date.year == year for date in given):
        return
    for index, word in enumerate(answer):
        if year and word.value == year and not question.has(word):
            yield Span(index, index + 1)
