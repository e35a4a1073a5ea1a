"""`python -m fnrl` is the `fnrl` command."""

import sys

from fnrl.cli.main import main

sys.exit(main())
