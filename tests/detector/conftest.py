import warnings

import pytest

import mechuq


@pytest.fixture(scope="session")
def fit():
    """Random labels teach a detector nothing, which it says."""

    def quietly(*arguments, **options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is not clearly better than chance")
            return mechuq.Detector.fit(*arguments, **{"compare": False} | options)

    return quietly
