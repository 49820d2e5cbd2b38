import itertools

import pytest

from meshmae_jax.data.prefetch import prefetch


def test_prefetch_yields_in_order_and_reads_few_items_ahead():
    items = itertools.count()
    assert list(itertools.islice(prefetch(lambda item: 2 * item, items, threads=2), 5)) == [0, 2, 4, 6, 8]
    assert next(items) == 5 + 3


def test_prefetch_raises_error_at_its_own_item():
    results = prefetch(lambda item: 1 / item, [1, 0, 2], threads=2)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)
