from pydoc_data.topics import topics

import pytest


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """A text file of Python's manual, with a paragraph on each line."""
    file = tmp_path_factory.mktemp("prose") / "manual.txt"
    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    file.write_text("\n".join(paragraph for paragraph in paragraphs if len(paragraph) > 20)[:60_000], "utf-8")
    return file
