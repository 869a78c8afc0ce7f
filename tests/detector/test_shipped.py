"""The shipped detector itself, on answers as assistants write them. None of these words was trained on."""

import pytest

import mechuq

pytestmark = pytest.mark.hub
SOURCE = (
    "The Kestrel ferry began sailing in 2004. It is suspended during January. It has 20 cabins, and was built in "
    "Slovakia. Bicycles travel free of charge."
)
FIRST, SECOND = "The Kestrel has been running since 2004", "You pay nothing to bring a bicycle"


def check(answer, source=SOURCE, question="What should I know about the ferry?"):
    return mechuq.check(question, answer, source)


def test_supported_sentences_have_a_low_risk_and_their_evidence():
    verdict = check(f"{FIRST}. {SECOND}. There are twenty cabins on board.")
    assert verdict.method == "token_probe" and verdict.risk < 0.3 and not verdict.spans and not verdict.warnings
    assert [one.text.split()[1] for one in verdict.evidence] == ["Kestrel", "travel", "has"]


@pytest.mark.parametrize(
    "form",
    [
        "{} [3]. {} [4].",
        "{}【7:1†fares】. {}【7:2†fares】.",
        "{} ([Ito, 2021](https://a.org/b)). {} ([Ray, 2019](https://a.org/c)).",
        "### Overview\n{}. {} 🚲.",
    ],
)
def test_markup_changes_nothing_and_offsets_count_it(form):
    invented = "Every cabin comes with a private sauna"
    for second in (SECOND, invented):
        plain, verdict = check(f"{FIRST}. {second}."), check(answer := form.format(FIRST, second))
        assert verdict.risk == plain.risk and bool(verdict.spans) == (second == invented)
        assert all(
            answer[span.start : span.end] == span.text and span.text.strip(".") in second for span in verdict.spans
        )


def test_declining_and_copying_are_not_marked():
    declined = check("Sorry, I can't find the fare in these documents. Would you like help with something else?")
    copied = check("It sank in 2011.", "It sank in 2011.")
    assert not declined.spans + copied.spans and max(declined.risk, copied.risk) < 0.01


@pytest.mark.parametrize(
    ("answer", "word", "evidence"),
    [
        ("It is not suspended during January.", "not", "suspended"),
        ("The ferry was built in Slovenia.", "Slovenia", "Slovakia"),
        ("The Kestrel began sailing in 2014.", "2014", "2004"),
        ("The ferry has thirty cabins.", "thirty", "20"),
    ],
)
def test_a_contradiction_is_marked_as_one(answer, word, evidence):
    verdict = check(answer)
    [span] = verdict.spans
    assert verdict.risk > 0.5 and word in span.text and span.kind == "contradicted"
    assert evidence in verdict.evidence[0].text


def test_a_question_is_no_evidence():
    verdict = check("Yes, a hot breakfast is served at seven.", question="Is a hot breakfast served at seven?")
    [span] = verdict.spans
    assert verdict.risk > 0.5 and "breakfast" in span.text and span.kind == "not_in_source"
    assert not verdict.evidence[0].text


@pytest.mark.parametrize(
    ("question", "right", "wrong"),
    [("Do bicycles travel free?", "Yes.", "No."), ("When did it start?", "2004", "1994")],
)
def test_a_short_answer_is_judged_with_its_question(question, right, wrong):
    assert check(right, question=question).risk < 0.5 < check(wrong, question=question).risk


def test_a_field_is_the_evidence_for_its_value_and_a_name_is_not():
    data = {"name": "Kestrel Ferry", "rating": 4.2, "PetsAllowed": False, "cabins": 20}
    verdict = check("Kestrel Ferry has a rating of 4.2. Kestrel Ferry allows pets.", data)
    assert [one.text for one in verdict.evidence] == ["rating: 4.2", "Pets Allowed: no"]
    assert [("pets" in span.text, span.kind) for span in verdict.spans] == [(True, "contradicted")]


@pytest.mark.parametrize(
    ("answer", "source"),
    [
        ("Die Fähre fährt seit 2004, und Fahrräder reisen kostenlos mit.", SOURCE),
        ("El ferry navega desde 2004, y las bicicletas viajan gratis.", SOURCE),
        (f"{FIRST}.", "红隼号渡轮于2004年开始航行，自行车可以免费搭载。"),
    ],
)
def test_another_language_gets_no_risk_and_the_reason(answer, source):
    with pytest.warns(UserWarning, match="is not in English"):
        assert check(answer, source).risk is None
