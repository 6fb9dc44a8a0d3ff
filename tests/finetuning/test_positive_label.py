"""The class whose f1 is reported belongs to the head, and is chosen again with a new one."""

import bertsmith
from tests import tiny
from tests.finetuning.test_honest_scores import texts


def test_a_new_head_takes_its_positive_class_from_its_own_rows(encoder, tmp_path):
    def tune(name, rarer, commoner, **options):
        table = tiny.write_table(tmp_path / f"{name}.csv", zip(texts(60), [rarer] * 20 + [commoner] * 40, strict=True))
        return bertsmith.finetune(table, out=tmp_path / name, steps=0, head_init="random", **options).positive_label

    assert tune("first", "angry", "calm", model=encoder) == "angry"
    assert tune("kept", "calm", "angry", model=tmp_path / "first") == "angry"
    assert tune("new", "calm", "angry", model=tmp_path / "first", new_head=True) == "calm"
