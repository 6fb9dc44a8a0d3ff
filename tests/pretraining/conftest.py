import pytest

from tests.pretraining import corpora


@pytest.fixture(scope="session")
def masked_lm(tmp_path_factory):
    return corpora.save_model(tmp_path_factory.mktemp("masked-lm"), num_hidden_layers=2)


@pytest.fixture(scope="session")
def counting(tmp_path_factory):
    return corpora.write(tmp_path_factory.mktemp("corpus") / "counting.txt", corpora.counting_documents())


@pytest.fixture(scope="session")
def varied(tmp_path_factory):
    return corpora.write(tmp_path_factory.mktemp("corpus") / "varied.txt", corpora.random_documents(3, count=60))
