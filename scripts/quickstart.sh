#!/usr/bin/env bash
# Set up, then extract features from the stereo pair that scikit-image ships.
set -euo pipefail
. "$(dirname "$0")/environment.sh"
enter_environment demo

python scripts/sample_photos.py quickstart/photos
d2d extract quickstart/photos -o quickstart/features.h5
d2d info quickstart/features.h5
echo "Next: . .venv/bin/activate && d2d extract YOUR_PHOTOS -o features.h5"
