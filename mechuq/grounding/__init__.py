"""Setting a response against its source: what changes in a reader model when the source is taken away.

source     what there is to check against, which `prompts` shows to the reader
reading    the reader's two passes; `words` has what needs no model
features   all of that for a probe, and `untrained` the scores that need none
evidence   the sentence of the source that each sentence leans on
"""

from mechuq.grounding.features import default_layers, token_features
from mechuq.grounding.reading import Contrast, contrast
from mechuq.grounding.source import Source

__all__ = ["Contrast", "Source", "contrast", "default_layers", "token_features"]
