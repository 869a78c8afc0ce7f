import random

import regex

from mechuq.labels import numbers


def test_looking_ahead_finds_the_same_numbers_as_trying_every_place():
    others = ["a", "A", "Half", "minus", "Negative", "-", "–", "$", ".", ",", "5", "3/8", "٣", "and", "point", "stone"]
    words, draw = [*numbers._VALUES, *others * 3], random.Random(0)
    text = "".join(draw.choice(words) + draw.choice(["", " ", " "]) for _ in range(5000))
    plain = [found.span() for found in regex.finditer(numbers.NUMBER, text, numbers.FLAGS)]
    assert len(plain) > 1000 and [(one.start, one.end) for one in numbers.numbers_in(text)] == plain
