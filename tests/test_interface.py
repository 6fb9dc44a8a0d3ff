from tests import interface


def lacking(whole, part):
    return {name: sorted(rest) for name, words in whole.items() if (rest := words - part.get(name, set()))}


def test_nothing_that_was_released_is_gone_renamed_or_moved():
    assert lacking(interface.pinned(), interface.current()) == {}


def test_whatever_is_public_is_pinned():
    assert lacking(interface.current(), interface.pinned()) == {}, "If it is meant to last: python -m tests.interface"
