"""A tank drains through a hole. The solver steps past the moment at which it is empty."""

import numpy as np

level, levels = 1.0, []
for _ in range(60):
    level -= 0.01 * np.sqrt(2 * 9.81 * level)
    levels.append(level)
print("mean level", np.mean(levels))
