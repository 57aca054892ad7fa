"""One plain download, which is not even saved."""

import os
import shutil
import sys
from urllib.request import urlopen

with urlopen(sys.argv[1]) as response, open(os.devnull, "wb") as nowhere:
    shutil.copyfileobj(response, nowhere, 1 << 20)
