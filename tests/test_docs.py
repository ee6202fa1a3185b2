"""Each page's samples run from top to bottom in an empty folder that has the README."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import GRANITE, SMOLLM
from tests.support.server import serving
from twinpass.models.families import FAMILIES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ELSEWHERE = ("make ", "python -m benchmarks")  # these are the tests themselves, or need an H100


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def sample_runs():
    """Yield each page that has Python twice: with tiny models, and as it is written, which downloads real ones."""
    for page in PAGES:
        if not samples(page, "python"):
            continue
        tiny_marks = []
        written_marks = [pytest.mark.slow, pytest.mark.hub]
        if page.stem == "exact":  # exact mode needs a GPU, and the mark `gpu` promises that nothing is downloaded
            tiny_marks.append(pytest.mark.gpu)
            written_marks.append(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))
        if page.stem == "trainers":
            tiny_marks.append(pytest.mark.integration)
        yield pytest.param(page, False, marks=tiny_marks, id=f"{page.stem}-tiny")
        yield pytest.param(page, True, marks=written_marks, id=f"{page.stem}-written")


@pytest.mark.parametrize(("page", "written"), list(sample_runs()))
def test_the_samples_run(page, written, tiny, tmp_path, monkeypatch):
    """With tiny models in place of the named ones, only the server's command and the Python run."""
    monkeypatch.chdir(shutil.copy(ROOT / "README.md", tmp_path).removesuffix("README.md"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), os.pathsep)
    monkeypatch.setitem(FAMILIES, "ministral", FAMILIES["mistral"])  # so that the entry of a sample goes afterwards
    swaps = {} if written else {SMOLLM: str(tiny("llama")), GRANITE: str(tiny("granitemoe"))}

    def swapped(text):
        for old, new in swaps.items():
            text = text.replace(old, new)
        return text

    with ExitStack() as servers:
        for command in "".join(samples(page, "sh")).replace("\\\n", "").splitlines():
            if command.startswith("twinpass serve") and (written or page.stem in ("server", "remote-sampling")):
                server = servers.enter_context(serving(*shlex.split(swapped(command), comments=True)[2:]))
                swaps[":8000"] = f":{server.port}"
            elif written and not command.startswith(ELSEWHERE):
                subprocess.run(swapped(command), shell=True, check=True)
        (tmp_path / "sample.py").write_text(swapped("\n".join(samples(page, "python"))), "utf-8")
        runpy.run_path(str(tmp_path / "sample.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target
