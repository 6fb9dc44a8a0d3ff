import bertsmith


def test_a_notebook_shows_a_field_a_line():
    result = bertsmith.EvaluateResult(examples=3, metrics=dict.fromkeys(["accuracy", "f1"], 1 / 3), backend="onnx")
    lines = result._repr_mimebundle_(include=None, exclude=None)["text/plain"].splitlines()
    assert [line.split("=")[0].strip() for line in lines] == ["EvaluateResult(examples", *list(vars(result))[1:]]
