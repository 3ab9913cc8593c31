"""Front workers share their counters through a file."""

from tiffin.front.siblings import QUEUED, Siblings


def test_a_replacement_gives_back_the_places_of_the_worker_that_died(tmp_path):
    first, third = Siblings(tmp_path, 0), Siblings(tmp_path, 2)
    first.add(QUEUED, 1)
    third.add(QUEUED, 5)
    assert first.total(QUEUED) == 6
    Siblings(tmp_path, 2)
    assert first.total(QUEUED) == 1
