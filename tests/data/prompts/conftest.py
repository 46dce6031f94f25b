import json

import pytest

from vargen.data.prompts import read_prompts


@pytest.fixture
def read(tmp_path):
    """Reads text as a file of this name, and anything else as JSON."""

    def run(content, name="p.csv"):
        path = tmp_path / (name if isinstance(content, str) else "p.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return read_prompts(path)

    return run
