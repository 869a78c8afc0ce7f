"""What `check` decides with no detector: markup, sentences that state no fact, copies, and the language."""

import copy

import numpy as np
import pytest

import mechuq
from mechuq.detector import readers
from mechuq.detector.claims import original_of, settled
from mechuq.detector.language import is_foreign
from mechuq.detector.markup import Plain
from mechuq.methods.source import Source
from tests import shipped

SOURCE = "The ferry leaves at ten. Bicycles travel free. It is false that dogs are banned."
PLAIN = "The ferry sails in October. A return costs 12 euros."
CITATIONS = [
    " [3]", "[1][2]", " [1, 4]", " [2-5], [7]", "[^1]", "[^fares]", " [doc2]", " [Source 1]", " [cite: 12]",
    " [[1]](https://a.org/b)", " [2](https://a.org/Ferry_(boat))", "【7:2†fares.pdf】", " (Passages 1 and 3)",
    " (as stated in passage 2)", " (Source: the timetable)", " (Okafor et al., 2019)", " (Ito & Ray, 2021, p. 4)",
    " [Okafor, 2019](https://a.org)", " ([a.org](https://a.org/?q=1))", " (https://a.org/b)", " [fares.pdf#page=2]",
    "²", "<sup>2</sup>", "\ue200cite\ue202turn0search1\ue201", r" \cite{ito21}", " ([3], [4])", " (Okafor 2019)",
]  # fmt: skip


@pytest.mark.parametrize("cited", CITATIONS)
def test_a_citation_is_left_out_on_either_side_of_a_full_stop(cited):
    assert Plain.of(f"The ferry sails in October{cited}. A return costs 12 euros{cited}.").text == PLAIN
    assert Plain.of(f"The ferry sails in October.{cited} A return costs 12 euros.{cited}").text == PLAIN


@pytest.mark.parametrize(
    "answer",
    [
        f"### Sailing times\n\n{PLAIN}",
        f"**In short:**\n{PLAIN}",
        f"Fares\n=====\n{PLAIN}",
        f"# {PLAIN}",
        f"> {PLAIN}\n\n---\n",
        "The **ferry** sails in _October_. ***A return*** costs `12` <b>euros</b>.",
        "**The *ferry* sails in October.** A [return](https://a.org/fares) costs 12 euros. [Fares](https://a.org)",
        f"According to [2], {PLAIN}",
        "The ferry sails in October 🚢. A return costs 12 euros. 👍🏽",
        f"{PLAIN}\n\n**Sources:**\n[1] The timetable\n- Fares, https://a.org/fares",
        f"{PLAIN}[^1]\n\n[^1]: The timetable of 2031.",
    ],
)
def test_headings_links_and_emphasis_are_left_out(answer):
    assert Plain.of(answer).text.strip() == PLAIN


@pytest.mark.parametrize(
    "answer",
    [
        "It costs 2 * 3 * 4 euros for 9 m², or 10² in max_fare_total.",
        "* One\n* Two\n\n1. Three",
        "The scores are [3, 5, 8], within [0, 1].",
        '{"decks": [1, 2]}',
        "It was built (March, 1998) by Ito (born 1950) in Kobe (Japan) [sic].",
        "Sources:\n- eggs\n- beans",
        "Book at https://a.org/book today.",
        "[4]",
    ],
)
def test_what_only_looks_like_markup_is_read(answer):
    assert Plain.of(answer).text == answer


def test_code_is_read_as_it_is():
    assert Plain.of("Use `fares[1]`:\n```py\n# Fares\nx = **a**\n```").text == "Use fares[1]:\n\n# Fares\nx = **a**\n"


def left_of(answer):
    left = list(answer)
    for start, end in settled(Source(SOURCE, "Does it stop at Skye?"), answer):
        left[start:end] = " " * (end - start)
    return "".join(left).strip()


@pytest.mark.parametrize(
    "answer",
    [
        "I’m sorry, but I don’t have enough information to say.",
        "Unfortunately, the provided context does not mention Skye, cabins, or meals.",
        "I was unable to locate that in your files. Could you tell me which route you mean?",
        "That isn't covered in the sources. Would you like me to search again?",
        "Cabin prices aren't given in the text I have. I'd be glad to answer something else. 🙂",
        "Sure! Let me know if you need more. I hope that helps!",
        "Which day are you travelling? If you have other questions, feel free to ask.",
    ],
)
def test_declining_offers_and_questions_back_state_no_fact(answer):
    assert not left_of(answer)


@pytest.mark.parametrize(
    ("answer", "claim"),
    [
        ("I can't confirm the fare, but cabins have a sauna.", "cabins have a sauna"),
        ("I don't know the fare because the line went bankrupt.", "the line went bankrupt"),
        ("I cannot say, it sank last week.", "it sank last week"),
        ("The documents don't say why; storms are the usual cause.", "storms are the usual cause"),
        ("Did you know that cabins have a sauna?", "cabins have a sauna"),
        ("Would you like a cabin, which comes with a sauna?", "comes with a sauna"),
        ("Shall I book the 7:45 crossing?", "crossing"),
        ("Do you want to hear about its captain, Ingrid Holm?", "Ingrid Holm"),
        ("Cabins have a sauna, would you like one?", "Cabins have a sauna"),
        ("Let me know soon, and the crew will cook for you.", "the crew will cook"),
        ("The ferry does not provide meals.", "does not provide meals"),
        ("I can't find the fare and all cabins have saunas.", "all cabins have saunas"),
        ("Of course.", "Of course"),
        ("Dogs are banned.", "Dogs are banned"),
        ("dogs are banned.", "dogs are banned"),
    ],
)
def test_a_claim_is_still_judged(answer, claim):
    assert claim in left_of(answer)


@pytest.mark.parametrize(
    ("source", "sentence", "is_copy"),
    [
        (SOURCE, "- Bicycles travel free", True),
        ("passage 2:Bicycles travel **free**.[4] Cars do not.", "Bicycles travel free.", True),
        ("Ten.", "Ten", True),
        ("Are cars free? No. Are bicycles? Yes.", "Yes.", False),
        ("Bicycles travel free?", "Bicycles travel free.", False),
        ("Myth: Bicycles travel free.", "Bicycles travel free.", False),
        ("The low is -5 degrees.", "The low is 5 degrees.", False),
        ("It takes 1.5 hours.", "It takes 15 hours.", False),
    ],
)
def test_only_a_whole_sentence_is_a_copy(source, sentence, is_copy):
    assert bool(original_of(Source(source), sentence)) == is_copy


def test_names_data_and_short_english_are_not_foreign():
    english = [
        "No.", "42", "José Ortega y Gasset", "São João del Rei, Belo Horizonte", "The capital is 東京.",
        "name: Café de la Gare\nstars: 4.5", '{"id": "a8f3", "temp_c": 21}', "Escherichia coli, Bacillus subtilis",
        "They serve pollo a la brasa and arroz con leche.", f"{SOURCE * 12} Die Fähre fährt um zehn Uhr ab.",
    ]  # fmt: skip
    foreign = ["Le bateau part à dix heures.", "De veerboot vertrekt om tien uur.", "渡轮十点出发。", "Паром уходит."]
    assert not [*filter(is_foreign, english)] and all(map(is_foreign, [*foreign, foreign[0] * 900, foreign[0].upper()]))


def test_another_language_gets_no_risk_and_the_reason(model):
    french = "Le bateau part à dix heures, et les vélos voyagent gratuitement."
    for answer, source, which in ((french, SOURCE, "answer"), (PLAIN, french, "source")):
        verdict = mechuq.Checker("no reader is loaded").check("When?", answer, source)
        [record] = mechuq.Checker(model).check_file([mechuq.Example("a", "When?", source, response=answer)])
        assert verdict.risk is record["risk"] is None and verdict.warnings == [record["error"]]
        assert f"The {which} is not in English" in record["error"]


@pytest.fixture(scope="module")
def own(model_of, tmp_path_factory):
    """A detector that marks every token that it is given."""
    answers = [("The ferry leaves.", []), ("Quick zebras vex.", ["Quick zebras vex."])] * 6
    rows = [
        {"question": "Why?", "context": f"{SOURCE} {n}", "response": a, "spans": s} for n, (a, s) in enumerate(answers)
    ]
    run = mechuq.run(model_of("llama"), rows, tmp_path_factory.mktemp("run"), ["token_probe"], shots=0)
    detector = mechuq.Detector.fit(run, "token_probe", compare=False)
    detector.scorer.probe.threshold_ = -50.0
    return detector


@pytest.fixture(params=["token_probe", "ungrounded"])
def check(request, model, tiny_shipped, tmp_path, monkeypatch):
    """With each of the two methods that keep the rules, set to mark every word that they judge."""
    detector = copy.deepcopy(tiny_shipped[0])
    detector.probe.threshold_ = -50.0
    shipped.stand_in(monkeypatch, tmp_path, detector, tiny_shipped[1])
    monkeypatch.setattr(readers, "_UNGROUNDED_THRESHOLD", 1e-4)
    checker = mechuq.Checker(None if request.param == "token_probe" else model)
    assert checker.is_trained == (request.param == "token_probe")
    return lambda answer, source=SOURCE: checker.check("When?", answer, source)


def test_markup_changes_no_risk_and_is_not_marked(check):
    answer = "## Fares\n**The ferry** sails in October.[1] A [return](https://a.org) costs 12 euros [2]."
    plain, verdict = check(PLAIN), check(answer)
    assert verdict.risk == plain.risk and np.array_equal(verdict.sentence_risk, plain.sentence_risk)
    assert verdict.answer == answer and verdict.sentences == answer[9:].replace("] A", "]|A").split("|")
    assert all(answer[start:end] == text for start, end, _, text in verdict.spans)
    marked = " ".join(span.text for span in verdict.spans)
    assert "October" in marked and not set(marked) & set("#*[]()/") and "Fares" not in marked


def test_only_claims_are_marked_and_a_marked_one_has_no_evidence(check):
    verdict = check("Bicycles travel free. I can't find the fare, but cabins have saunas. Can I help you further?")
    [span] = verdict.spans
    assert "cabins have saunas" in span.text and "fare" not in span.text
    assert verdict.sentence_risk[[0, 2]].max() < 1e-5 < min(verdict.sentence_risk[1], verdict.risk)
    assert [one.text for one in verdict.evidence] == ["Bicycles travel free.", "", ""]
    assert verdict.to_dict()["sentences"][1]["evidence"] is None and "saunas" in verdict._repr_html_()


def test_an_answer_that_only_declines_or_copies_has_a_risk_near_zero(check):
    for verdict in (check("Sorry, I do not know."), check("Cars cost more.", "Cars cost more.")):
        assert 0 < verdict.risk < 1e-5 and not verdict.spans


def test_your_own_detector_gets_the_answer_whole_in_any_language(model, own):
    for answer in ("Bicycles travel free. **Sorry**, I do not know [1].", "Le bateau part à dix heures."):
        checked, scored = (
            mechuq.Checker(model, own).check("When?", answer, SOURCE),
            own.score(model, "When?", SOURCE, answer),
        )
        assert checked.risk == pytest.approx(scored.risk, abs=1e-3) and checked.sentences == scored.sentences
        assert [span.text for span in checked.spans] == [span.text for span in scored.spans] == [answer]
