from pydoc_data.topics import topics

import pytest


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """Python's own manual, a paragraph to a line."""
    file = tmp_path_factory.mktemp("prose") / "manual.txt"
    paragraphs = (" ".join(own.split()) for topic in topics.values() for own in topic.split("\n\n"))
    file.write_text("\n".join(own for own in paragraphs if len(own) > 20)[:60_000], "utf-8")
    return file
