"""`python -m numba_hopper`."""

import sys

from numba_hopper.cli.main import main

sys.exit(main())
