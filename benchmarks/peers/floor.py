"""The floor: Python imports NumPy and reads the file on all cores, as fast as we know how."""

import os
import sys
import threading

os.environ["OPENBLAS_NUM_THREADS"] = "1"
import numpy as np

BLOCK = 1 << 20
descriptor = os.open(sys.argv[1], os.O_RDONLY)
size, cores = os.fstat(descriptor).st_size, os.cpu_count()


def read(part):
    memory = np.empty(BLOCK + 4096, np.uint8)
    buffer = memory[-memory.ctypes.data % 4096 :][:BLOCK]
    share = -(-size // BLOCK // cores) * BLOCK + BLOCK
    for offset in range(part * share, min(size, (part + 1) * share), BLOCK):
        os.preadv(descriptor, [buffer], offset)


threads = [threading.Thread(target=read, args=(part,)) for part in range(cores)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
