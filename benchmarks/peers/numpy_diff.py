"""The script that a user would write to compare two files."""

import sys

import h5py
import numpy as np

with h5py.File(sys.argv[1]) as a, h5py.File(sys.argv[2]) as b:
    sys.exit(not all(np.allclose(a[name][...], b[name][...], rtol=1e-4, atol=0) for name in a))
