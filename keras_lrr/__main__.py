"""`python -m keras_lrr` is the `keras-lrr` command."""

import sys

from keras_lrr.cli import main

if __name__ == "__main__":
    sys.exit(main())
