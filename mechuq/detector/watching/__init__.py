"""Scoring what users generate with their own Hugging Face model, from the passes that generate it.

watch         the object of the `with` block, and its verdicts
intercepting  stands in for the model's `generate`; `generate_call` reads the arguments of one call
following     keeps what that call's passes compute; `live` reports it token by token
"""

from mechuq.detector.watching.live import OnToken
from mechuq.detector.watching.watch import Watch

__all__ = ["OnToken", "Watch"]
