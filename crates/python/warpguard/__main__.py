"""`python -m warpguard` is the command."""

import os
import sys

from ._command import executable

os.execv(executable(), ["warpguard", *sys.argv[1:]])
