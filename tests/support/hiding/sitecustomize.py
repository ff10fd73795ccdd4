"""Makes the packages in DSRUN_TEST_HIDDEN look as if they were not installed."""

import os
import sys

sys.modules.update(dict.fromkeys(os.environ.get("DSRUN_TEST_HIDDEN", "").split()))
