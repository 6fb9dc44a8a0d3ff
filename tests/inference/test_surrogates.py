import pytest

import bertsmith


@pytest.mark.parametrize("half", ["\ud83d", "\udce9"], ids=["cut-emoji", "undecoded-byte"])
def test_half_of_a_surrogate_pair_is_refused_with_its_row(exported, half):
    model = bertsmith.load(exported)
    with pytest.raises(bertsmith.InputError, match="half of a surrogate pair") as refusal:
        model.predict(["cat"] * 3000 + [f"red {half}"])
    assert str(refusal.value).startswith(f"Text 3001 holds {half!a}")


def test_it_is_found_in_the_second_text_of_a_pair(bert):
    model = bertsmith.load(bert)
    assert model.predict([("cat", "\U0001f600")])
    with pytest.raises(bertsmith.InputError, match=r"Text 2 holds .* surrogate"):
        model.predict([("cat", "dog"), ("cat", "\ud83d")])
