"""`python -m svdjax`."""

import sys

from svdjax.cli import main

if __name__ == "__main__":
    sys.exit(main())
