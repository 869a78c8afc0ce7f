"""The parts of an English answer that need no detector: those that state no fact, and those that copy the source."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import regex

from mechuq.data.segmenting import Span, sentence_offsets, token_offsets, words_of
from mechuq.detector.markup import Plain
from mechuq.labels.numbers import numbers_in
from mechuq.methods.source import Source, vocabulary_of
from mechuq.probes.tokens import TokenLabels

_LEAST_COPIED_WORDS = 3  # a bare "Yes." of the source may answer another question
_MOST_HEADING_WORDS = 5
_LABEL = regex.compile(r"^(?:[-*•]\s|\d+[.)]\s|(?i:[\w ,]{0,30}\b(?:passage|document|text|content) ?\d*:))")
_COPIED = regex.compile(r"\w+(?:[.,]\d+)*|[^\w\s.!\"'“”‘’]")

_RULE = regex.compile(r"[-|:=+\s]+")
_TABLE_HEAD = regex.compile(r"^\|[^\d\n]*+(?=\n\|?[ :]*+--)", regex.MULTILINE)
_ASSENT = regex.compile(r"\s*((?:Sure|Certainly|Of course)[!.,])\s+\w")  # by itself, it is the answer

# Where a clause ends, so that a claim may begin.
_TURN = regex.compile(
    r"""[;:(—–] | \ -\ | \b(?:but|however|(?:al)?though|because|since|while|whereas|yet|except|besides|only|given\ that
        |(?:other|apart|aside)\ (?:than|from)|as(?=\ (?:it|they|the|there)\b)|(?<=(?:know|aware|note)\ )that
        |(?<=\w{4}\ )(?<!(?:about|with|answer)\ )(?:that|which|who)(?=\ (?:is|are|was|were|has|have|\w+ed)\b))\b
    | (?<!^(?:\w+|(?:based\ on|from|in)\ [\w ]+))(?:,|\band\b)
        (?=\ (?:so|which|who|where|whose|it|its|they|he|she|we|you|there|the|this|an?|\w+ing
            |(?:\w+\ ){1,3}(?:is|are|was|were|has|have|had|will|costs?|\w{3,}ed))\b)""",
    regex.IGNORECASE | regex.VERBOSE,
)
_SOURCES = r"""(?:(?:the|these|those|this|your|my)\ )?(?:(?:given|provided|available|retrieved|supplied|search)\ )?
    (?:passages?|documents?|documentation|sources?|context|texts?|articles?|information|results|excerpts?)
    (?:\ \d+|\ (?:you\ )?(?:given|provided|shared)|\ I\ have(?:\ access\ to)?)?"""
_NO_FACT = regex.compile(
    rf"""\W*?(?:(?:unfortunately|sorry|therefore|so|sadly|I'm\ afraid|(?:based\ on|from|in)\ {_SOURCES}),?\ )*(?:
        # Declining
        (?:I(?:\ am|'m|\ was)?\ )?(?:unable|not\ able)\ to\ (?P<tell>answer|find|locate|determine|confirm|verify|tell
            |say(?!\ enough)|provide|give|help|assist|know|see\ any\w*
            |have\ (?:\w+\ ){{0,3}}(?:information|details|access|data))\b.*
        | I\ (?:(?:ca|could|do|did|wo)n't|cannot|(?:can|could|do|did)\ not|wasn't\ able\ to)\ (?&tell)\b.*
        | I(?:'m|\ am)\ not\ (?:sure|certain|seeing\ any\w*|finding)\b.*
        | (?:I\ (?:found|have|see)|there(?:\ is|'s))\ (?:no\ (?:\w+\ )?(?:information|mention|details)
            |nothing\ about)\b.*
        | (?:{_SOURCES}\ do(?:es)?(?:n't|\ not)|none\ of\ {_SOURCES})\ (?:\w+ly\ )?(?:say|mention|specif|state|cover
            |address|answer|discuss|(?:contain|provide|include|give)s?\ (?:\w+\ ){{0,2}}(?:information|details)).*
        | (?:[\w']+\ ){{0,8}}(?:is\ not|isn't|are\ not|aren't|(?:that|it)'s\ not)
            \ (?:(?:mention|specifi|stat|cover|address|provid|includ)ed\ |available\ |given\ )?in\ {_SOURCES}\W*
        | no\ (?:information|details)\b.*\bin\ {_SOURCES}\W*
        # Courtesy, and offers of help
        | (?:(?:I'm|I\ am)\ (?:\w+\ )?sorry|sorry|I\ apologi[sz]e|(?:my\ )?apologies|(?:good|great)\ question
            |thank(?:s|\ you)(?:\ for\ (?:asking|your\ \w+))?|you're\ welcome|hello|hi|[😀-🙏])\W*
        | (?:I\ )?hope\ (?:this|that|it)\ (?:\w+\ )?(?:helps|helpful|answers\ your\ question)\W*
        | (?:if\ (?:you|there)\b[^,]*,\ )?(?:please\ |just\ )?(?:let\ me\ know|(?:feel\ free|don't\ hesitate)\ to\ ask
            |(?:I(?:'d|'m|'ll|\ would|\ am|\ will)\ (?:be\ )?)?(?:happy|glad)\ to\ (?&offer)
            |I\ can\ (?P<offer>help|assist|answer|look|check|search|try))\b.*
        # Questions back
        | (?!(?:did|do)\ you\ (?:know|reali[sz]e)|(?:are|were)\ you\ aware|have\ you\ heard)
            (?:(?:would|could|can|do|did|are|were|have|shall|should|may)\ (?:you|I)|(?:is\ there\ )?anything
            |(?:what|which|how|when|where|who)(?=.*\b(?:you|your|I)\b))\b.*\?\W*
    )""",
    regex.IGNORECASE | regex.VERBOSE,
)


def settled(source: Source, answer: str) -> list[Span]:
    """Where the answer copies a whole sentence of the source, or states no fact."""
    found = []
    for start, end in sentence_offsets(answer):
        if original_of(source, sentence := answer[start:end]) or _RULE.fullmatch(sentence) or is_heading(sentence):
            found.append((start, end))
        else:
            found += [(start + first, start + last) for first, last in without_facts(source, sentence)]
    found += [head.span() for head in _TABLE_HEAD.finditer(answer)]
    return found + [assent.span(1) for assent in [_ASSENT.match(answer)] if assent]


def judged_tokens(source: Source, answer: str, tokens: Sequence[str]) -> TokenLabels:
    """Those that may be part of an unsupported claim."""
    is_open = np.ones(len(answer), dtype=bool)
    for start, end in settled(source, answer):
        is_open[start : len(answer) - len(answer[end:].lstrip())] = False
    return is_open[(token_offsets(tokens, answer)[:, 1] - 1).clip(0)]


def is_heading(sentence: str) -> bool:
    """Such as "Opening hours:", which is read as the start of each short item below it."""
    return sentence.endswith(":") and len(sentence.split()) <= _MOST_HEADING_WORDS and not any(numbers_in(sentence))


def original_of(source: Source, sentence: str) -> Span | None:
    """The source's sentence that has the same words. Part of one does not count, since the rest may deny it."""
    words, originals = _words(sentence), _originals(source)
    return originals.get(words) if len(words) >= _LEAST_COPIED_WORDS or len(originals) == 1 else None


def without_facts(source: Source, sentence: str) -> Iterator[Span]:
    """Clauses that decline, offer help or ask back. One that brings a name or a number of its own is a claim."""
    sentence, known = sentence.replace("’", "'"), vocabulary_of(source).runs
    turns = [turn.span() for turn in _TURN.finditer(sentence)]
    asks = "?" * sentence.endswith("?")
    for (opens, start), (end, _) in zip([(0, 0), *turns], [*turns, (len(sentence), 0)], strict=True):
        clause = sentence[start:end]
        named = [word for word in words_of(clause)[1:] if word.is_content and not clause[word.start].islower()]
        if _NO_FACT.fullmatch(clause + asks) and all((word.stem,) in known for word in named):
            yield opens, end


def _words(sentence: str) -> tuple[str, ...]:
    return tuple(_COPIED.findall(_LABEL.sub("", sentence)))


@lru_cache(maxsize=4)
def _originals(source: Source) -> dict[tuple[str, ...], Span]:
    plain = Plain.of(source.text)
    sentences = source.sentences if plain.text == source.text else sentence_offsets(plain.text)
    return {_words(plain.text[start:end]): plain.around(start, end) for start, end in sentences}
