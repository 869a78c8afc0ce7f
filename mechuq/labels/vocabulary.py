"""The small classes of words that the rules know. All are folded, and most are English."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARTICLES = _words("a an the")
AUXILIARIES = _words(
    "am is are was were be been being do does did has have had can could will would shall should may might must"
)
QUESTION_WORDS = _words("what which who whom whose when where why how")
APPROXIMATIONS = _words("about around approximately roughly nearly almost circa typically usually generally")
FUNCTION_WORDS = (
    ARTICLES
    | AUXILIARIES
    | QUESTION_WORDS
    | APPROXIMATIONS
    | _words(
        """of in on at to for from by with as into onto over under near between during through within until since
        after before and or but if so than then that this these those there it its he him his she her they them their
        we our you your i my me also very some any each such both either de la le el di da du del der van von"""
    )
)

# Words that a name can go without: Queen Victoria, the Pacific Ocean.
TITLES = _words(
    """mr mrs ms miss doctor professor sir dame lord lady king queen prince princess emperor empress pope saint
    president senator governor general admiral captain colonel lieutenant judge justice chief minister prime"""
)
KINDS = _words(
    """ocean sea river lake mount mountain mountains island islands isle desert bay gulf strait valley city town county
    state province republic kingdom empire dynasty street avenue road park bridge stadium university college company
    corporation limited inc plc club fc band team party language war battle treaty act award prize day junior senior"""
)
# Words that start too many names to stand for one, as Galileo and Stanford can.
COMMON_OPENINGS = _words(
    """adam albert alexander alice andrew anne anthony arthur barbara benjamin brian carlos catherine charles charlie
    chris christopher daniel david donald edward elizabeth emily francis frank frederick george harry helen henry
    isaac jacob james jennifer jimmy johann johnny joseph julia louis margaret maria marie martin matthew michael
    nicholas patrick peter philip pierre richard robert roger ronald samuel sarah simon stephen steve steven susan
    thomas victor vincent walter william
    american black british central golden grand great green little lower middle national northern eastern southern
    western royal santa united upper white"""
)
# Words that make another name of a name: West Virginia, New Mexico.
DISTINCTIONS = _words("north south east west new")
OPPOSITES = _words(
    """red orange yellow green blue purple pink brown black white gray left right upper lower inner outer front back
    large small high low long short hot cold positive negative male female northern southern eastern western"""
)

NEGATIONS = _words("not no never neither nor cannot nicht kein keine pas non nao niet nie не нет 不 ليس ليست")
CONTRASTS = _words("unlike except besides instead than")
FAULTS = _words("wrong incorrect false untrue mistaken")
ALTERNATIVES = _words("or oder ou или 或 أو")
GUESSES = _words("maybe perhaps possibly might could alternatively")

UNITS = _words(
    """percent degree celsius fahrenheit kelvin dollar euro pound yen cent meter kilometer centimeter millimeter mile
    yard foot inch gram kilogram mg ton ounce liter ml gallon mph kph minute hour day week month year decade century
    bc ad a.m. p.m."""
)

# fmt: off
ABBREVIATIONS = {
    "%": "percent", "°": "degree", "$": "dollar", "€": "euro", "£": "pound", "&": "and", "n't": "not",
    "km": "kilometer", "cm": "centimeter", "mm": "millimeter", "kg": "kilogram", "lb": "pound", "lbs": "pound",
    "ft": "foot", "feet": "foot", "mi": "mile", "oz": "ounce", "yr": "year", "yrs": "year", "hr": "hour", "hrs": "hour",
    "mins": "minute", "st": "saint", "mt": "mount", "dr": "doctor", "jr": "junior", "sr": "senior", "ave": "avenue",
    "ltd": "limited", "corp": "corporation", "bce": "bc", "grey": "gray", "aluminium": "aluminum",
    "men": "man", "women": "woman", "children": "child", "teeth": "tooth", "mice": "mouse", "geese": "goose",
}
AFTER_A_NUMBER = {
    "m": "meter", "g": "gram", "l": "liter", "h": "hour", "c": "celsius", "f": "fahrenheit", "k": "kelvin",
    "am": "a.m.", "pm": "p.m.",
}
# fmt: on
