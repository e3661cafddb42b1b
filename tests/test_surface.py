from tests.fixtures.surface import RECORD, surface


def test_the_public_surface_is_the_recorded_one():
    recorded, current = {*RECORD.read_text().splitlines()}, {*surface()}
    assert recorded - current == set(), "this breaks users' programs, unless it only adds options"
    assert current - recorded == set(), "record it with: python -m tests.fixtures.surface"
