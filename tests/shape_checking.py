"""The type checker that jaxtyping applies to the packages under pytest, so that wrong annotations fail."""

import numpy as np
from beartype import BeartypeConf, FrozenDict, beartype

NUMPY_SCALARS = FrozenDict({int: int | np.integer, float: float | int | np.number})
check_types = beartype(conf=BeartypeConf(hint_overrides=NUMPY_SCALARS))
