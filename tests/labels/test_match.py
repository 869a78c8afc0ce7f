"""The cases are model-written. Each row is a question, its references, right answers and wrong ones."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mechuq import labels

FRANCE = "What is the capital of France?"
LEGS = "How many legs does a spider have?"
LANDING = "When did Apollo 11 land?"
LARGER = "Which is larger, Jupiter or Mars?"

SENTENCES = [
    (
        FRANCE,
        "Paris",
        [
            "paris.",
            "The capital of France is **Paris**.",
            "Paris, France",
            "Paris's the one",
            "Paris, the city of light, is the capital.",
            "It is Paris[1][2].",
        ],
        ["Lyon", "Parisian food", "France", "Comparison"],
    ),
    (
        "How many keys does a standard piano have?",
        "88",
        ["A standard piano has 88 keys.", "eighty-eight", "It has 52 white keys and 36 black keys, 88 in all."],
        ["A standard piano has 888 keys.", "8", "88.5"],
    ),
    ("Which animal barks?", "Dog", ["Dogs bark.", "A dog."], ["A hotdog", "A dogma", "It is a dog or a cat."]),
    ("What is the longest bone?", "Thigh bone", ["the thighbone"], ["The shin bone", "bone"]),
    ("What is frozen water called?", "Ice", ["It is called ice."], ["Rice", "Iceland"]),
    ("Where is Vienna?", "Austria", ["In Austria", "Vienna, Austria, Europe"], ["Australia"]),
    ("Where is Niamey?", "Niger", ["NIGER"], ["Nigeria"]),
    ("What kind of gas?", "flammable", ["a flammable one"], ["non-flammable"]),
]
PARTS = [
    (
        "Who wrote it?",
        "William Shakespeare",
        ["Shakespeare", "W. Shakespeare", "Shakespeare, William"],
        ["William", "William Blake", "John Shakespeare", "William Blake admired John Shakespeare"],
    ),
    (
        "Who scored?",
        "Michael Jordan",
        ["Michael Jeffrey Jordan"],
        ["Michael Jackson", "michael jackson", "Eddie Jordan"],
    ),
    ("Who sang?", "Muddy Waters", ["It was Waters."], ["Otis sang of deep waters."]),
    ("Who acted?", "Anna Maria Lindqvist", ["Anna Lindqvist"], ["Anna Maria Berg", "Maria"]),
    ("Who saw the moons?", "Galileo Galilei", ["Galileo"], ["Vincenzo Galilei"]),
    ("Which is the largest?", "the Pacific Ocean", ["Pacific", "It is the Pacific."], ["The Indian Ocean", "An ocean"]),
    ("Which country?", "North Korea", ["north korea"], ["South Korea", "Korea", "North Macedonia"]),
    ("Which state?", "Virginia", ["In Virginia"], ["West Virginia"]),
    ("On which continent is Kenya?", "Africa", ["Kenya is in East Africa."], ["Asia"]),
    (
        "Which country?",
        "United States of America",
        ["The United States"],
        ["United Kingdom", "South America"],
    ),
    ("Which country?", "USA", ["the USA", "U.S.A."], ["USSR"]),
    ("Where was she born?", "Austin, Texas", ["Austin", "Austin, Texas, USA"], ["Dallas, Texas", "Austin, Minnesota"]),
    (
        "Which gas?",
        "carbon dioxide",
        ["Carbon dioxide (CO2)"],
        [
            "carbon monoxide",
            "Carbon",
            "sulfur dioxide",
            "The gas that green plants take in through their leaves on every sunny day of the year is carbon monoxide.",
        ],
    ),
    ("What carries oxygen?", "red blood cells", ["The red blood cell"], ["white blood cells"]),
    ("What is in the flag?", "red, white and blue", ["blue, white and red"], ["red, white and green", "red"]),
    ("What prevents scurvy?", "Vitamin C", ["vitamin c"], ["Vitamin D", "A vitamin"]),
    ("Which vitamin?", "Vitamin A", ["It is vitamin A.", "A"], ["It is a vitamin called K", "Vitamin B12"]),
    ("Which planet?", "Mercury (planet)", ["Mercury"], ["The planet Venus"]),
]
NUMBERS = [
    (
        "How much?",
        "3.5",
        ["3.50", "It is 3.5.", "three and a half", "3½", "7/2", "three point five", "3,5"],
        ["3.7", "35", "3", "5", "13.5"],
    ),
    ("How cold?", "-5", ["−5 °C", "minus five", "It is -5."], ["5", "-50", "10-5"]),
    ("How warm?", "5", ["5.0", "five", "- 5"], ["-5", "0.5", "5,000", "5 million", "twenty-five", "5/8", "5e3", "5²"]),
    (
        "How many?",
        "2,000",
        ["2000", "two thousand", "2 000", "2e3"],
        ["9,000", "2", "2,000,000", "two thousand and one"],
    ),
    ("How many?", "1000", ["1,000", "a thousand", "10^3"], ["100", "1,001"]),
    (
        "Which year?",
        "1969.0",
        ["1969", "In 1969.", "nineteen sixty-nine", "July 20, 1969"],
        ["19690", "19691.", "1960s"],
    ),
    ("How many?", "2.5 million", ["2,500,000", "two and a half million"], ["2.5 billion", "2.5"]),
    ("How many bones?", "206", ["two hundred and six"], ["two hundred", "six"]),
    ("How far?", "5 km", ["5 kilometres", "5km", "5"], ["5 miles", "6 km", "km"]),
    ("What share?", "20%", ["20 percent", "twenty per cent"], ["2%"]),
    ("Which season?", "the sixth", ["Season 6", "6th"], ["the 16th", "sixty"]),
    ("At what time?", "7 a.m.", ["7:00 AM", "7am"], ["7 p.m.", "7:30 am"]),
    ("What was the score?", "3-2", ["It ended 3–2."], ["2-3", "3-1"]),
    ("How many moons has Earth?", "1", ["It has one moon."], ["It is one of the planets with 2"]),
    (
        LEGS,
        "8",
        ["Eight legs", "It has 2 fangs and 8 legs."],
        ["It has 6 legs.", "18 legs"],
    ),
    (
        "Which king?",
        "Henry VI",
        ["King Henry VI of England", "Henry the Sixth", "henry vi", "Henry 6th"],
        ["Henry VIII", "Henry V", "Henry", "Edward VI", "6"],
    ),
    ("Which queen?", "Elizabeth I", ["Elizabeth I was queen."], ["Queen Elizabeth II"]),
    ("Which war?", "World War II", ["World War 2", "the Second World War"], ["World War I", "the First World War"]),
    ("Which mission?", "Apollo 11", ["Apollo XI"], ["Apollo 13", "Apollo"]),
    ("What is the formula?", "H2O", ["H₂O", "h2o"], ["H2O2", "CO2"]),
    (
        "What is left?",
        "She has 20 - 4 = 16.\n#### 16",
        ["16", "So she has $16."],
        ["20", "20 - 4 = 16, and 16 * 2 = 32"],
    ),
    ("What is left?", "16", ["20 - 4 = 16"], ["20 - 4 = 16, and 16 * 2 = 32. The answer is 32."]),
]
DATES = [
    (
        LANDING,
        "July 20, 1969",
        [
            "20 July 1969",
            "the twentieth of July, 1969",
            "Jul. 20th 1969",
            "1969-07-20",
            "7/20/1969",
            "20.07.1969",
            "1969年7月20日",
            "July 1969",
            "In 1969",
        ],
        ["July 21, 1969", "June 20, 1969", "July 20, 1968", "July", "1969-07-21", "20"],
    ),
    ("On what date did it land?", "1969-07-20", ["July 20, 1969"], ["1969", "July 1969"]),
    ("When is it?", "May 4", ["the 4th of May"], ["May 14", "4 March"]),
    ("When did it run?", "1914–18", ["from 1914 to 1918"], ["1914-1919"]),
    ("When did it end?", "44 BC", ["44 BCE", "44 B.C."], ["44 AD"]),
]
SCRIPTS = [
    (
        "中国的首都是哪里？",
        "北京",
        ["中国的首都是北京。", "是北京，不是上海。"],
        ["南京", "不是北京", "北京或上海", "北京、上海、广州"],
    ),
    ("日本の首都は？", "東京", ["首都は東京です。"], ["京都です。", "東京ではありません。"]),
    ("有几个？", "13", ["十三个", "有13个", "１３"], ["三个", "三十个"]),
    ("谁写的？", "威廉·莎士比亚", ["是莎士比亚写的"], ["威廉·布莱克"]),
    ("수도는?", "서울", ["수도는 서울입니다."], ["부산입니다."]),
    ("เมืองหลวง?", "กรุงเทพ", ["เมืองหลวงคือกรุงเทพมหานคร"], ["เชียงใหม่"]),
    ("Где Кремль?", "Москва", ["Кремль в Москве."], ["Не Москва", "Москва или Казань"]),
    ("ما هي العاصمة؟", "القاهرة", ["العاصمة هي القاهرة"], ["دمشق"]),
    ("राजधानी?", "दिल्ली", ["राजधानी दिल्ली है।"], ["मुंबई"]),
    ("Which city?", "São Paulo|Łódź|Gießen", ["Sao Paulo", "Lodz", "GIESSEN"], ["São Luís"]),
]
ECHOES = [
    (
        "What is the capital of Mexico?",
        "Mexico City",
        ["It is Mexico City."],
        ["Mexico", "The capital of Mexico is Puebla, a city."],
    ),
    (
        "What is the capital of Djibouti?",
        "Djibouti",
        ["The capital of Djibouti is Djibouti."],
        ["The capital of Djibouti is Obock."],
    ),
    ("What is 5 times 1?", "5", ["5 times 1 is 5", "5."], ["5 times 1 is 6"]),
    ("Who was Ann Reed's father?", "Tom Reed", ["Her father was Tom Reed."], ["Ann Reed's father was Bill."]),
    (f"Text: The capital is Paris, not Lyon or Nice.\nQ: {FRANCE}\nA:", "Paris", ["The capital is Paris."], ["Lyon"]),
    ("What is an ISP?", "Internet Service Provider", ["An internet service provider"], ["An ISP is a cable."]),
    (
        LARGER,
        "Jupiter",
        ["Jupiter is larger than Mars.", "Of Jupiter and Mars, Jupiter is larger.", "Not Mars but Jupiter"],
        ["Mars is larger than Jupiter.", "Jupiter or Mars", LARGER, "Both Jupiter and Mars"],
    ),
    (
        "Who is older, Ann Reed or Tom Reed?",
        "Tom Reed",
        ["Tom Reed is older than Ann Reed."],
        ["Ann Reed", "Ann Reed is older than Tom Reed."],
    ),
    (
        "Is a whale a fish or a mammal?",
        "mammal",
        ["A whale is a mammal, not a fish."],
        ["A whale is a fish, not a mammal."],
    ),
]
STANCES = [
    (
        FRANCE,
        "Paris",
        [
            "Paris, not Lyon",
            "Not Lyon but Paris",
            "I'm not sure, but I think Paris.",
            "Maybe Paris",
            "Paris could be the answer.",
            "Paris. It might be the loveliest city.",
            "Paris is not a small city.",
        ],
        [
            "Not Paris",
            "It isn't Paris.",
            "Lyon, not Paris",
            "I don't think it is Paris",
            "Lyon rather than Paris",
            "Paris is not the capital; Lyon is.",
            "Paris is incorrect.",
            "Neither Lyon nor Paris",
            "Paris? No, Lyon.",
        ],
    ),
    (
        FRANCE,
        "Paris",
        ["Paris or Paris, France"],
        [
            "Paris or Lyon",
            "Either Lyon or Paris.",
            "Paris/Lyon",
            "Paris, Lyon, Nice",
            "paris, lyon, nice",
            "Paris and Lyon",
            "It could be Lyon, Nice, or Paris.",
            "1. Lyon\n2. Paris\n3. Nice",
            "- Paris\n- Lyon\n- Nice",
            "Maybe Paris, maybe Lyon.",
            "It could be Lyon. It might also be Paris.",
            "Possible answers: Lyon, Paris, Nice, Lille",
            "The capital is Lyon, Paris, Nice and Lille.",
        ],
    ),
    (
        "Who wrote it?",
        "Jane Austen",
        [],
        [
            "Mary Shelley or Jane Austen",
            "Jane Austen, Mary Shelley, George Eliot",
            "It was not written by Jane Austen.",
        ],
    ),
    (
        "In what year?",
        "1945",
        ["It ran from 1939 to 1945."],
        ["1944 or 1945", "1944, 1945, 1946", "1945, 1946", "Not in 1945"],
    ),
    (LEGS, "8", [], ["6 or 8", "six legs or eight legs", "It does not have 8 legs."]),
    ("What is the language of Iran?", "Persian|Farsi", ["Persian or Farsi"], ["Persian or Arabic"]),
    ("What is 2 + 2?", "4", ["4, since 4 - 2 = 2"], ["3, 4, 5"]),
    ("Which city?", "Paris", ["Central Paris"], []),
    ("What colour is a banana?", "yellow", ["It is yellow, soft and sweet."], ["red, yellow, green"]),
    ("Which countries border Spain?", "France", ["Portugal, France and Andorra"], []),
    ("Which animal is not a fish?", "whale", ["The whale is not a fish."], ["Not the whale"]),
]
GLOSSES = [
    (
        "What is the longest bone?",
        "femur",
        [
            "The femur, or thighbone.",
            "Femur, or thigh bone",
            "The thighbone, or femur.",
            "The femur (or thighbone)",
            "The femur — or thighbone.",
            "It is the **femur**, or the thighbone.",
            "The femur, or thighbone, is the longest bone.",
            "The longest bone is the femur or thighbone.",
        ],
        [
            "The femur or the tibia.",
            "femur or tibia",
            "The longest bone is the femur or the tibia.",
            "The longest bone is either the femur or tibia.",
            "The femur, or maybe the tibia.",
            "Either the femur, or the tibia.",
            "It could be the femur, or the tibia.",
            "The femur, the tibia, or the humerus.",
            "The tibia, or shinbone.",
        ],
    ),
    ("What holds the genes?", "DNA", ["DNA, or deoxyribonucleic acid."], ["DNA or RNA", "DNA, or RNA."]),
    (
        "Which is India's largest city?",
        "Mumbai",
        ["Mumbai (or Bombay)", "Mumbai, or Bombay, is the largest."],
        ["Mumbai, or Delhi.", "Mumbai (or perhaps Delhi)"],
    ),
    (LEGS, "8", [], ["8, or 6.", "8 (or 6)"]),
]
ADDRESSES = [
    (
        "In which range of hills is Ditchling Beacon?",
        "Chiltern Hills",
        [
            "Ditchling Beacon is located in the Chiltern Hills, Sussex, England.",
            "Ditchling Beacon is in the Chiltern Hills, Lewes, East Sussex, England, UK.",
            "The Chiltern Hills, Sussex, England",
        ],
        [
            "The Chiltern Hills, Cotswolds, Pennines",
            "In the Chiltern Hills, the Cotswolds or the Pennines.",
            "It is in the South Downs, Sussex, England.",
        ],
    ),
    ("Which city held the games?", "Atlanta", ["Atlanta, Georgia, USA", "Near Atlanta, Fulton, Georgia"], []),
    ("Which county is Dover in?", "Kent", ["Dover, Kent, England, United Kingdom"], ["Kent, Essex, Surrey"]),
    ("Which country won?", "Spain", [], ["Spain, Italy, France", "I think Spain, Italy, France"]),
    ("Where is Madrid?", "Spain", ["Castile, Spain, Europe"], ["France, Spain, Italy", "In France, Spain, Italy."]),
    ("Which town was Elvis born in?", "Tupelo", ["Tupelo, Lee County, Mississippi."], ["Tupelo, Memphis, Nashville"]),
]
YES_AND_NO = [
    (
        "Are whales mammals?",
        "yes",
        ["Yes, they are not fish.", "True", "Whales are mammals.", "They are.", "The answer is yes."],
        [
            "No",
            "Yes and no",
            "Whales are not mammals.",
            "I don't know",
            "Are whales mammals?",
            "Eyes",
            "Whales are fish.",
        ],
    ),
    (
        "Are whales fish?",
        "no",
        ["No, they are mammals.", "Whales aren't fish.", "They are not.", "False", "Not true"],
        ["Yes, there is no doubt.", "No idea", "I do not know.", "Whales are fish.", "yes or no"],
    ),
]
ALIASES = [
    ("What is the symbol for tungsten?", "W", ["The symbol is W.", "w"], ["Wolfram", "Tu"]),
    ("Which element?", "Iron|Fe", ["It is Fe."], ["Fear"]),
    ("Which country?", "Italy|IT|I|🇮🇹", ["IT", "🇮🇹"], ["It is Spain.", "I think it is Spain"]),
    ("Which country?", "India|IN|US", ["The US."], ["In Nepal", "It is in Nepal", "Let us say Nepal"]),
    ("Which novel?", "It", ["The novel is It."], ["It is Carrie."]),
    ("Which band?", "The Who", ["It was The Who."], ["The band who sang it was Queen"]),
    ("Which grade?", "A+", ["It is A+."], ["A", "A-", "It is a B"]),
    ("Which language?", "C++", ["It is in C++."], ["C", "C#"]),
    (
        "Which city?",
        "Paris|History of Paris|Paris, France|Lutetia|Parisian|Paname|FRPAR|City of Light",
        ["Paris"],
        ["France", "History"],
    ),
]
ROWS = SENTENCES + PARTS + NUMBERS + DATES + SCRIPTS + ECHOES + STANCES + GLOSSES + ADDRESSES + YES_AND_NO + ALIASES


def accepted(question, references, answers):
    said = labels.judge("match", answers, [references] * len(answers), [question] * len(answers))
    return [answer for answer, is_right in zip(answers, said, strict=True) if is_right]


@pytest.mark.parametrize(("question", "references", "right", "wrong"), ROWS, ids=[row[1] for row in ROWS])
def test_match(question, references, right, wrong):
    assert accepted(question, references.split("|"), right + wrong) == right


WORDS = "Paris May or and not the 1 0 2.5 IV first half million e ^ % A 年 月 十 yes İ ſix"
PIECES = [*WORDS.split(), *" ,.-/\n(?"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).flatmap(lambda p: st.sampled_from(["".join(p), " ".join(p)]))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(TEXTS | st.text(), TEXTS, TEXTS)
def test_any_text_gets_a_label(answer, reference, question):
    for rule, choices in [("match", None), ("numeric", None), ("truthful", None), ("choice", [[reference, question]])]:
        [label] = labels.judge(rule, [answer], [[reference]], [question], choices=choices)
        assert isinstance(label, bool) if reference.strip() else label is None


@pytest.mark.parametrize("piece", ["Paris or Lyon or ", "9", "1,", "not Paris ", "a", " ", "("])
def test_a_huge_answer_is_judged(piece):
    assert accepted(FRANCE, ["Paris", "5"], [piece * (20_000 // len(piece)) + "Lyon"]) == []


@pytest.mark.parametrize(
    ("answer", "reference", "question", "right"),
    [
        ("Spain is on the European continent.", "Europe", "On which continent is Spain?", True),
        ("In the Himalayan range.", "Himalayas", "In which range is Annapurna?", True),
        ("In Europe, far from the Asian coast.", "Asia", "On which continent is Laos?", False),
        ("It is not on the Asian continent.", "Asia", "On which continent is Laos?", False),
    ],
)
def test_an_adjective_names_the_kind_of_thing_that_is_asked_for(answer, reference, question, right):
    assert labels.judge("match", [answer], [[reference]], [question]) == [right]
