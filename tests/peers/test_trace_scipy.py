"""Programs of SciPy, pandas, scikit-learn and Numba."""

import pytest
from traced import assert_fails_at_its_origin, by_command, in_a_block, origin_line

HEAD = """import numpy as np, pandas as pd
from scipy import integrate, interpolate, linalg, optimize, special, stats
x = np.array([4.0, -1.0, 0.0, 9.0])
table = pd.DataFrame({"group": list("aabc"), "x": x, "gappy": [1, None, 3, 4]})
"""
FAULTS = {
    "compiled code": "y = special.boxcox(x, 0.5)  # origin\nprint(y)",
    "a solver's callback": """def rate(y, t):
    return -np.sqrt(y) - 1  # origin
print(integrate.odeint(rate, 1.0, np.linspace(0, 9, 9)))""",
    "an objective": "def cost(p):\n    return np.log(p[0] - 5)  # origin\nprint(optimize.minimize(cost, [1.0]).fun)",
    "an integrand": "def f(t):\n    return np.sqrt(t)  # origin\nprint(integrate.quad(f, -1, 1)[0])",
    "refused by a library": "y = np.log(x)  # origin\nlinalg.solve(np.diag(y), x)",
    "a test's result": "result = stats.pearsonr(x, 0 * x)  # origin\nprint(result.statistic)",
    "np.nan itself": "result = stats.spearmanr(x, 0 * x)  # origin\nprint(np.mean([result.statistic, 1]))",
    "a statistic of an Inf": "ratio = table.gappy / table.x  # origin\nprint(ratio.std())",
    "an expression": "table.eval('ratio = x / x').to_csv('a.csv')  # origin",
    "a column": "table['root'] = np.sqrt(table.x)  # origin\ntable.to_csv('a.csv')",
    "a ratio": "table['ratio'] = table.gappy / table.x  # origin\nprint(table.groupby('group').ratio.mean())",
    "into an estimator": """from sklearn.linear_model import Ridge
y = np.log(x)  # origin
Ridge().fit(y[:, None], x)""",
    "Numba": """import numba
@numba.njit
def root(x): return np.sqrt(x) * 2
y = root(x)  # origin
print(y)""",
}
HEALTHY = {
    "pandas' gaps": "print(table.x.diff(), table.x.rolling(2).mean(), table.x.shift() * 2, table.describe())",
    "pandas' statistics": "print(table.groupby('group').x.std(), table.x[:0].mean(), table[['x', 'gappy']].corr())",
    "np.nan as a literal": "stats.spearmanr(x, 0 * x); print(np.nan, [np.nan, 1] * 2)",
    "alignment": "print(table.x[:2] + table.x[1:], table.merge(table[:1], on='x', how='left'), table.reindex([9]))",
    "another column": "table['root'] = np.sqrt(table.x); print(table.gappy, table[['x', 'gappy']])",
    "rows that are dropped": "table['root'] = np.sqrt(table.x); print(table[table.x >= 0])",
    "filled": "print(np.sqrt(table.x).fillna(0), (1 / table.x).replace(np.inf, np.nan))",
    "outside an interpolation": "print(interpolate.interp1d(x, x, bounds_error=False)([99.0]))",
    "bounds": "print(optimize.minimize(lambda p: p @ p, x, bounds=[(-np.inf, np.inf)] * 4).x, stats.norm.support())",
    "a rejected trial": "print(optimize.minimize(lambda p: p[0] - np.log(p[0]), [9.0], method='Nelder-Mead').x)",
    "an integral to infinity": "print(integrate.quad(lambda t: 1 / (1 + np.exp(t)), 0, np.inf))",
}


@pytest.mark.parametrize("text", FAULTS.values(), ids=FAULTS)
def test_a_fault(text):
    assert_fails_at_its_origin(HEAD + text)


@pytest.mark.parametrize("text", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_program(text):
    assert in_a_block(HEAD + "x * 1\n" + text)["findings"] == []


def test_a_function_that_is_pickled_to_joblibs_workers():
    text = """import joblib, numpy as np
def work(value):
    return np.sqrt(np.array([value]))  # origin
print(joblib.Parallel(2)(joblib.delayed(work)(value) for value in (1.0, -1.0)))"""
    code, report, _ = by_command(text)
    assert (code, report["origin"]["line"]) == (1, origin_line(text))


def test_an_object_that_is_pickled():
    text = """import pickle, numpy as np
class Model:
    def __init__(self): self.weights = np.zeros(2) / 0  # origin
pickle.dump(Model(), open("model.pkl", "wb"))"""
    assert by_command(text)[1]["origin"]["line"] == origin_line(text)
