from hypothesis import given
from hypothesis import strategies as st

from oarlock.data.order import Cursor, DataOrder


@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 3), st.booleans())
def test_g4_each_row_comes_once_an_epoch_and_a_cursor_alone_resumes_the_order(size, batch_size, epochs, shuffle):
    order, cursor, seen = DataOrder(size, batch_size, shuffle, seed=5), Cursor(), [[] for _ in range(epochs)]
    for left in range(order.steps_until(epochs, cursor), 0, -1):
        assert order.steps_until(epochs, cursor) == left
        rows, after = order.take(cursor)
        assert DataOrder(size, batch_size, shuffle, seed=5).take(cursor) == (rows, after)
        seen[cursor.epoch] += rows
        cursor = after
    assert cursor == Cursor(epochs, 0)
    assert [sorted(rows) if shuffle else rows for rows in seen] == [list(range(size))] * epochs


def test_the_order_changes_with_seed_and_epoch():
    orders = {tuple(DataOrder(20, 20, True, seed).take(Cursor(epoch))[0]) for seed in (0, 1) for epoch in (0, 1)}
    assert len(orders) == 4
