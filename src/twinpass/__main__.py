"""`python -m twinpass`, which is the same as the `twinpass` command."""

from .cli import main

main()
