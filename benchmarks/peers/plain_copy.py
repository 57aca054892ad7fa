"""A plain copy that is on the disk when it ends."""

import os
import shutil
import sys

os.fsync(os.open(shutil.copyfile(*sys.argv[1:]), os.O_RDONLY))
