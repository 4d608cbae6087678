"""The same as `quantize perplexity`."""

import sys

from quantizer.cli import main

if __name__ == "__main__":
    main(["perplexity", *sys.argv[1:]], prog_name="quantize")
