import sys

import pytest

from twinpass.cli import main


@pytest.fixture
def twinpass(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["twinpass", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return run
