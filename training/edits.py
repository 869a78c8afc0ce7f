"""Labels that cost nothing: a supported sentence beside a short source, and the same with one of the two changed."""

import calendar
import json
import random
import re
from pathlib import Path

from mechuq.data.segmenting import sentence_offsets, words_of
from mechuq.detector.premises import evidence_for
from mechuq.methods.source import Source, vocabulary_of
from training.sets import Item, Response, sample

DATASET = "Edits"
OF_EACH_KIND, SHORT_ANSWERS = 90, 80
_LEAST_FOUND = 0.7  # of a claim's content words, for its evidence to stand as its whole source
_DATES = [list(calendar.day_name), [name for name in calendar.month_name if name not in ("", "May")]]
_NUMBER = re.compile(r"(?<![\w.,:])(?<![Pp]assage )\d+(?![.,:]\d|\w)")
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{3,}\b")
_VERB = re.compile(r"\b(?:is|are|was|were|can|will|should|would|could) (?!not\b|also\b|an?\b|the\b)(?=([a-z]+))")
_FIELD = re.compile(r"([A-Z][\w ]+|\w+): (yes|no)$", re.M)
_STATEMENT = re.compile(r"(\w+(?: \w+){0,4}?) (is|are|was|were|can|will|should|would|could) ([^,]+)\.")
_YES_AND_NO = [("Yes.", "No."), ("Yes", "No"), ("yes", "no"), ("Yes, that's right.", "No, that's wrong.")]
# `check` leaves out most markup before it reads, but not these.
_FORMATS = ["{}", "{}", "{}", "- {}", "* {}", "1. {}", "• {}", "Answer: {}", "In short: {}", "Key point - {}"]


def free_labels(items, data):
    """Mostly from RAGTruth's responses that have no span. Each keeps its source's group, and so its fold."""
    claims = [claim for item in items if item.dataset == "RAGTruth" for claim in _supported(item)]
    return [*edited(claims), *yes_or_no(claims), *short_answers(data)]


def edited(claims):
    names = sorted({name for _, _, claim in claims for name in _NAME.findall(claim)} - {*_DATES[0], *_DATES[1]})
    kinds = [_number, _date, lambda *given: _name(*given, names), _negation, _field, _no_evidence]
    for number, kind in enumerate(kinds):
        draw = random.Random(number)
        cases = []
        for item, source, claim in draw.sample(claims, len(claims)):
            if len(cases) < OF_EACH_KIND and (found := kind(source, claim, item.source, draw)):
                cases.append((item.group, source, claim, *found))
        for group, source, claim, other, responses in cases:
            form = draw.choice(_FORMATS)
            by_source = {source: [Response(claim, [])]}
            by_source.setdefault(other, []).extend(responses)
            for text, own in by_source.items():
                yield Item(DATASET, DATASET, group, Source(text), [_formatted(one, form) for one in own])


def yes_or_no(claims):
    """A claim as a question, with both answers. Half of the sources deny it."""
    draw, found = random.Random(0), []
    for item, source, claim in draw.sample(claims, len(claims)):
        if (parts := _STATEMENT.fullmatch(claim)) and not re.search(r"\bnot\b", claim):
            subject = parts[1] if parts[1].istitle() and " " in parts[1] else parts[1][0].lower() + parts[1][1:]
            question = f"{parts[2].title()} {subject} {parts[3]}?"
            denial = _field(source, claim, item.source, draw) or _negation(source, claim, item.source, draw)
            other = denial[0] if denial else source
            right, wrong = draw.choice(_YES_AND_NO)[:: 1 if other == source else -1]
            responses = [Response(right, []), Response(wrong, [(0, len(wrong))], [True])]
            found.append((other == source, Item(DATASET, DATASET, item.group, Source(other, question), responses)))
    agreeing, denying = ([item for holds, item in found if holds == side] for side in (True, False))
    return [item for pair in zip(agreeing, denying, strict=False) for item in pair][: 2 * SHORT_ANSWERS]


def short_answers(data):
    """SQuAD's answers of a few words, each beside its sentence, and against another answer from that sentence."""
    articles = json.loads((Path(data) / "squad" / "xquad.en.json").read_text(encoding="utf-8"))["data"]
    found = []
    for paragraph in (one for article in articles for one in article["paragraphs"]):
        context, answers = paragraph["context"], {qa["answers"][0]["text"]: qa for qa in paragraph["qas"]}
        for start, end in sentence_offsets(context):
            own = [text for text, qa in answers.items() if start <= qa["answers"][0]["answer_start"] < end]
            own = [text for text in own if len(text.split()) <= 4]
            if len(own) > 1 and own[0] not in own[1] and own[1] not in own[0]:
                source = Source(context[start:end], answers[own[0]]["question"])
                responses = [Response(f"{own[0]}.", []), Response(f"{own[1]}.", [(0, len(own[1]))])]
                found.append(Item(DATASET, DATASET, context[:50], source, responses))
    return sample(found, SHORT_ANSWERS, lambda item: item.source.text)


def _supported(item):
    for response in (one for one in item.responses if not one.spans):
        for start, end in sentence_offsets(response.text):
            claim = response.text[start:end]
            if 30 < len(claim) < 130 and claim[0].isupper() and claim.endswith(".") and "assage" not in claim:
                found = [item.source.text[first:last] for first, last in evidence_for(item.source, claim)]
                source = ("\n" if "\n" in item.source.text else " ").join(found)
                if len(source) < 330 and _found(source, claim) >= _LEAST_FOUND:
                    yield item, source, claim


def _found(source, claim):
    known = vocabulary_of(Source(source)).runs
    words = [(word.stem,) in known for word in words_of(claim) if word.is_content]
    return sum(words) / max(len(words), 1)


def _replaced(source, claim, matches, other, draw):
    """The source with another word in place of one that the claim relies on."""
    shared = [match for match in matches if re.search(rf"\b{match[0]}\b", source)]
    if not shared or (new := other((word := draw.choice(shared))[0])) in source + claim:
        return None
    return re.sub(rf"\b{word[0]}\b", new, source), [Response(claim, [word.span()], [True])]


def _number(source, claim, whole, draw):
    return _replaced(source, claim, _NUMBER.finditer(claim), lambda old: str(int(old) + draw.randint(1, 9)), draw)


def _date(source, claim, whole, draw):
    names = draw.choice(_DATES)
    if "hours," in source:  # another line would have the day
        return None
    return _replaced(source, claim, re.finditer("|".join(names), claim), lambda old: draw.choice(names), draw)


def _name(source, claim, whole, draw, names):
    return _replaced(source, claim, _NAME.finditer(claim), lambda old: draw.choice(names), draw)


def _negation(source, claim, whole, draw):
    """In the claim, or in the source, where a claim that has it too is supported."""
    for verb in _VERB.finditer(claim):
        if source.count(said := verb[0] + verb[1]) == 1:
            denied = f"{verb[0]}not {verb[1]}"
            denial, span = claim.replace(said, denied, 1), (verb.start(), verb.end(1))
            if draw.random() < 0.5:
                return source, [Response(denial, [(span[0], span[1] + len("not "))], [True])]
            return source.replace(said, denied), [Response(claim, [span], [True]), Response(denial, [])]
    return None


def _field(source, claim, whole, draw):
    for field in _FIELD.finditer(source):
        if said := re.search(rf"\b{field[1].removeprefix('Restaurants ')}\b", claim, re.I):
            other = source[: field.start(2)] + {"yes": "no", "no": "yes"}[field[2]] + source[field.end(2) :]
            return other, [Response(claim, [said.span()], [True])]
    return None


def _no_evidence(source, claim, whole, draw):
    """Two other sentences of the source, which have few of the claim's words."""
    others = [whole.text[start:end] for start, end in whole.sentences]
    others = [text for text in others if 30 < len(text) < 160 and text not in source and _found(text, claim) < 0.3]
    if len(others) < 2:
        return None
    return " ".join(draw.sample(others, 2)), [Response(claim, [(0, len(claim))], [False])]


def _formatted(response, form):
    lead = form.index("{")
    spans = [(start + lead, end + lead) for start, end in response.spans]
    return Response(form.format(response.text), spans, response.contradicted)
