import sys

from dlprof_jupyter.cli import main

sys.exit(main())
