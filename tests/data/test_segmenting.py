"""Sentences, and the offsets of tokens."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mechuq.data.segmenting import marked_spans, sentence_offsets, sentence_spans, token_offsets


def test_sentences_keep_their_numbers_initials_and_references():
    text = f"Steps:\n\n1. Ask Dr. J. K. Doe, at 5 p.m. today. 2. Pay $3.50.[{'111 ' * 12}]\x1c1. Mix\r\n你好。世界"
    found = [text[start:end] for start, end in sentence_offsets(text)]
    assert found[:2] == ["Steps:", "1. Ask Dr. J. K. Doe, at 5 p.m. today."] and found[-2:] == ["你好。", "世界"]


def test_a_reference_stays_with_its_sentence_and_an_inch_opens_no_quotation():
    sentences = ["It sails in October.[1]", 'A 5" disk is old.', "It is red.", 'The 7" one is new.']
    text = " ".join(sentences)
    assert [text[start:end] for start, end in sentence_offsets(text)] == sentences


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text('ab A.1!?"(\n∯ȸ&♨你。 \x1c', max_size=60))
def test_sentences_hold_all_of_any_text(text):
    assert "".join("".join(text[start:end] for start, end in sentence_offsets(text)).split()) == "".join(text.split())


def test_offsets_follow_a_text_that_the_tokenizer_changed():
    text = "  cafe\u0301 is " * 150 + "ﬁne now"
    tokens = [*[" café", " is"] * 150, " fine", " now"]
    offsets = token_offsets(tokens, text)
    assert {text[start:end].strip() for start, end in offsets[1:-2:2]} == {"is"} and offsets[-1].tolist() == [
        len(text) - 4,
        len(text),
    ]
    tokens, risks = ["A", " Syd", "ney", " port", ".\n", "Yes", " ."], np.array([0, 0, 0.6, 0.9, 0.7, 0.5, 0])
    spans = marked_spans(text := "".join(tokens), token_offsets(tokens, text), risks, 0.5)
    assert [(text[start:end], risk) for start, end, risk in spans] == [("Sydney port.", 0.9), ("Yes", 0.5)]


@pytest.mark.parametrize(
    "sentences",
    [
        [],
        ["J|.| Doe| is| 3|.|5|."],
        ["Yes|.", ' "|No|!"', " Why|?|\n|\n", "So"],
        ["\n|是|。", "不"],
        ["One|\n", "Two|.| "],
    ],
)
def test_sentences(sentences):
    tokens = [token for sentence in sentences for token in sentence.split("|")]
    assert ["|".join(tokens[span]) for span in sentence_spans(tokens)] == sentences
