from tensorcheck.api.checks import check_numerics as check_numerics
from tensorcheck.api.checks import scan as scan
from tensorcheck.core.errors import NumericsError as NumericsError
from tensorcheck.core.errors import TensorcheckError as TensorcheckError
from tensorcheck.core.report import Report as Report

__version__: str
