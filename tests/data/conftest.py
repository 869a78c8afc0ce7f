import json

import pytest

from mechuq.data import read_examples


@pytest.fixture
def read(tmp_path):
    """Read a file of that name, which holds some text, bytes, or records as JSON Lines."""

    def write_and_read(name, content, **options):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(tmp_path / name, **options)

    return write_and_read
