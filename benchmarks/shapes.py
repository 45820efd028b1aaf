"""Time the default variant on images from portrait to 48 megapixels, and on 1 to 1,000 prompts."""

import sys

from benchmarks import stages

SIZES = [(640, 480), (1080, 1920), (1024, 1024), (3840, 2160), (8000, 6000)]

if __name__ == "__main__":
    sys.exit(stages.main("shapes", __doc__, ["default"], SIZES, (1, 4, 16, 64, 256, 1000)))
