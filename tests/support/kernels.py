import re
from pathlib import Path

import twinpass.ops


def launched_kernels():
    """The names of all kernels that the source launches."""
    sources = (file.read_text() for file in Path(twinpass.ops.__file__).parent.glob("*/kernels*.py"))
    launched = {name for source in sources for name in re.findall(r"launch\(\s*(\w+),", source)}
    assert len(launched) >= 15
    return launched
