"""An answer without its markup, which a reader would take for words that the source lacks."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import regex
from jaxtyping import Bool, Int

from mechuq.data.segmenting import Span

_CODE = regex.compile(r"(?<!`)(?P<cut>```\w*+|`)(?P<code>(?<=```\w*)[\s\S]+?(?=```)|[^`\n]++)(?P<cut>```|`)")
_PARTS = {
    "url": r"(?:https?://|www\.)[^\s<>()\[\]]++",
    "target": r"\((?:[^()\n]|\([^()\n]*+\)){1,2000}+\)",
    "numbers": r"[1-9]\d{0,2}(?:(?:\ ?[,;&–-]\ ?|,?\ and\ )[1-9]\d{0,2}){0,20}",
    "kind": r"(?i:source|passage|doc(?:ument)?|ref(?:erence)?|cit(?:e|ation)|context|chunk|result|web|page|pp?\.)s?",
    "work": r"(?!(?:Jan|Febr)uary|March|April|May|June|July|August|(?:Septem|Octo|Novem|Decem)ber"
    r"|Spring|Summer|Fall|Autumn|Winter|(?:Since|In|From|Until|Born|Died|Built|Founded|Established)\ )"
    r"(?:\p{Lu}[\p{L}'’-]++,?\ (?:&\ |and\ )?){1,4}(?:et\ al\.?,?\ )?"
    r"(?:19|20)\d\d[a-z]?(?:,\ pp?\.\ ?[\d–-]+)?",
    "file": r"\b[\w-]{1,100}+\.(?:pdf|docx?|txt|md|html?)\b[^\[\]()\n]{0,20}",
}
_NAMED = r"""(?:(?i:see\ (?:also\ )?|from\ |(?:as\ )?\w+ed\ in\ )?
    (?:{kind}[\ _:\#]{{0,2}}{numbers}|{work}|{url})(?:[,;]\ ?|\ and\ )?)++
    | (?i:sources?|citation):[^\[\]()\n]{{1,200}}""".format(**_PARTS)
_CITATION = r"""(?:
    \[\[?(?:{numbers}|{kind}|{named}|{file}|\^[\w-]++\^?)\]\]?(?:{target})?  # [1], [^a], [doc2], [Lee, 2020](url)
    | \((?:{named}|(?:see\ )?(?:(?:\[[^\[\]\n]++\]{target}|\[{numbers}\])[,;\ ]*)++)\)  # (passage 2), ([a](url))
    | (?<=[.!?]\ ?)(?:Source:\ )?(?:\[[^\[\]\n]++\]{target}|<?{url}>?)(?=\ *$|\ \p{{Lu}})  # after its sentence
    | 【[^【】\n]{{1,200}}】 | \ue200[^\ue200\ue201]{{1,200}}\ue201 | :contentReference\[\S+?\}}
    | \\cite[pt]?\{{[^{{}}]++\}} | (?<=\p{{L}}{{4}}|\D[.,])(?:[⁰¹²³⁴-⁹]++|<sup>[^<>]{{1,20}}</sup>)
)""".format(named=_NAMED, **_PARTS)
# With no digit and few words, a heading names a subject. Any other may state something, and loses only its marks.
_TITLE = r"(?:\d+\.\ )?(?:[^\s\d.]++\ *+){1,5}"
_MARKUP = [
    regex.compile(pattern, regex.MULTILINE | regex.VERBOSE)
    for pattern in (
        # After these words, numbers in brackets are a value.
        r"(?P<cut>(?<!\ )\ *+"
        r"(?<!(?:\b(?:is|are|was|were|returns|range|interval|list)|[=:\[])\ *(?=\[[\d,\ ]+\](?!\()))"
        rf"{_CITATION}(?:[,;]?\ ?{_CITATION})*+)",
        rf"(?P<cut>\b(?i:according\ to|as\ \w+\ in|per)\ {_CITATION},\ )",
        rf"^(?P<cut>(?:\#{{1,6}}\ +{_TITLE}|\*\*(?=[^\n]*:\**\ *$){_TITLE}|{_TITLE}\r?\n(?:===++|---++))\r?\n\s*+)",
        rf"^(?P<cut>\W{{0,6}}(?i:sources?|references?|citations?)[:*\ ]*+"  # a list of them
        rf"(?:\s*+(?:\[\^?\d+\]|.{{0,300}}?(?:{_PARTS['url']}|{_PARTS['file']}|\(\d{{4}}\)\.))[^\n]*+)++)",
        rf"^(?P<cut>\[\^[\w-]+\]:.*|\[\w+\]:\ *{_PARTS['url']}.*|\ *(?:[-*_=]\ ?){{3,}}+\r?$|\#{{1,6}}\ +|>\ (?!\d))",
        rf"(?P<cut>!?\[)[^\[\]\n]++(?P<cut>\]{_PARTS['target']})",
        r"(?<![\w*])(?P<cut>(?P<mark>\*{1,3}+|_{1,3}+))(?=\S)[^\n]{1,1000}?(?<=[^\s*_])(?P<cut>(?P=mark))(?!\w)",
        r"(?<![\w*])(?P<cut>\*)[^\s*][^*\n]*+(?<=\S)(?P<cut>\*)(?!\w)",  # within other emphasis
        # Emoji, but for those that say yes, no or how good.
        r"(?P<cut>(?<!\ )\ *+(?:(?![✅❌✔✖🚫⭐])\p{Extended_Pictographic}[\ufe0f\u200d🏻-🏿]*+)++)",
        r"(?P<cut></?(?:[biu]|em|strong|mark|cite|a)(?:\ \w+=[^<>\n]*+)?>)",
    )
]


@dataclass(frozen=True, eq=False)
class Plain:
    """The characters of `given` at `places`, which spell `text`."""

    given: str
    text: str
    places: Int[np.ndarray, " character"]

    @classmethod
    def of(cls, given: str, keeps_markup: bool = False) -> "Plain":
        """An answer that is nothing but markup stays whole."""
        places = np.arange(len(given)) if keeps_markup else np.flatnonzero(~_is_markup(given))
        text = "".join(given[place] for place in places.tolist())
        return cls(given, text, places) if keeps_markup or any(map(str.isalnum, text)) else cls.of(given, True)

    def pieces(self, start: int, end: int) -> list[Span]:
        """Where the words of `text[start:end]` lie in `given`, with no markup inside a piece."""
        runs = groupby(enumerate(self.places[start:end].tolist()), lambda pair: pair[1] - pair[0])
        found = []
        for places in ([place for _, place in run if not self.given[place].isspace()] for _, run in runs):
            if any(self.given[place].isalnum() for place in places):
                found.append((places[0], places[-1] + 1))
        return found

    def around(self, start: int, end: int) -> Span:
        """Where `text[start:end]` lies in `given`, with the marks that open and close it."""
        if start == end:
            return (place := int(self.places[start - 1]) + 1 if start else 0), place
        first, last = int(self.places[start]), int(self.places[end - 1]) + 1
        before = self.given[self.places[start - 1] + 1 if start else 0 : first]
        after = self.given[last : self.places[end] if end < len(self.text) else None]
        opening = before[len(before.rstrip("*_`[")) :] if not start or self.text[start - 1].isspace() else ""
        return first - len(opening), last + len(after.partition("\n")[0].rstrip())


def _is_markup(text: str) -> Bool[np.ndarray, " character"]:
    cut, code = np.zeros((2, len(text)), dtype=bool)
    for match in _CODE.finditer(text):
        code[slice(*match.span("code"))] = True
    for match in (match for pattern in (_CODE, *_MARKUP) for match in pattern.finditer(text)):
        for start, end in match.spans("cut"):
            cut[start:end] = True
    return cut & ~code
