"""`python -m tdmjax`."""

from tdmjax.cli import main

main()
