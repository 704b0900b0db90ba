import sys

from wtaflow.cli import main

sys.exit(main())
