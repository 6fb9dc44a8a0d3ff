import json
import logging
import os
import re
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bertsmith import InputError
from bertsmith.compression.recipe.file import read_recipe, write_recipe
from bertsmith.compression.recipe.schema import (
    ActivationQuantization,
    Distillation,
    HeadPruning,
    Match,
    Recipe,
    Round,
    SparsePruning,
    UnitPruning,
    WeightQuantization,
)

quick = settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
needs_data = pytest.mark.skipif("BERTSMITH_DATA" not in os.environ, reason="needs the public data")


@pytest.fixture
def read(tmp_path):
    """Reads a dict as a JSON file, and text or bytes as the file of the given name."""

    def read(content, name="r.yaml"):
        if isinstance(content, dict):
            content, name = json.dumps(content), "r.json"
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_recipe(tmp_path / name)

    return read


def refusal(read, *arguments):
    with pytest.raises(InputError, match=r"^The recipe \S+r\.(yaml|json)") as caught:
        read(*arguments)
    return str(caught.value)


def config(name, params=None, group=None, **shared):
    """A DeepSpeed config with one technique enabled, which has one group if there are `params`."""
    groups = {"g": {"params": params, "modules": ["dense"]} | (group or {})} if params is not None else {}
    block = {"shared_parameters": {"enabled": True} | shared, "different_groups": groups}
    return {"compression_training": {name: block}}


def engine(**keys):
    return {"compression_training": {}} | keys


def reduction(**keys):
    return {"compression_training": {"layer_reduction": {"enabled": True} | keys}}


HALF = {"dense_ratio": 0.5}
EIGHT_TO_FOUR = {"start_bits": 8, "target_bits": 4, "quantization_period": 50}
MIXED = {"enabled": True, "quantize_change_ratio": 0.1}
WHOLE = Recipe(
    layers=(0, 2),
    vocab_size=500,
    rounds=(Round(heads=(4, 0), widths=(64, 32), steps=0), Round(simulate_int8=True)),
    weight_quantization=(WeightQuantization(modules=(r"layer\.\d",), bits=2, start_bits=8, period=5),),
    activation_quantization=(ActivationQuantization(modules=("query", "key"), static=True),),
    sparse_pruning=(SparsePruning(modules=(".",), keep=0.5, block="2:4", end=9, excluded=("pooler",)),),
    row_pruning=(UnitPruning(modules=("intermediate",), start=3, keep=0.25),),
    head_pruning=(HeadPruning(modules=("attention.output",), keep=0.5, num_heads=4),),
    int8=False,
    distillation=Distillation(
        mode="none", hard_weight=(0.0, 1.0), matches=(Match(teacher=(1, 2), student=1, loss="fsp"),)
    ),
    training={"lr": 0.0001, "steps": 10},
)
WHOLE_TEXT = r"""layers: [0, 2]
vocab_size: 500
rounds:
- heads: [4, 0]
  widths: [64, 32]
  steps: 0
- {simulate_int8: true}
weight_quantization:
- modules: [layer\.\d]
  bits: 2
  start_bits: 8
  period: 5
activation_quantization:
- modules: [query, key]
  static: true
sparse_pruning:
- modules: [.]
  keep: 0.5
  block: '2:4'
  end: 9
  excluded: [pooler]
row_pruning:
- modules: [intermediate]
  start: 3
  keep: 0.25
head_pruning:
- modules: [attention.output]
  keep: 0.5
  num_heads: 4
int8: false
distillation:
  mode: none
  hard_weight: [0.0, 1.0]
  matches:
  - teacher: [1, 2]
    student: 1
    loss: fsp
training: {lr: 0.0001, steps: 10}
"""


def test_a_recipe_is_written_without_its_defaults(tmp_path):
    write_recipe(tmp_path / "recipe.yaml", WHOLE)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("recipe.yaml", WHOLE_TEXT)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_our_fields_are_read_from_yaml_and_json(read, encoding):
    assert read(WHOLE_TEXT.replace("\n", "\r\n").encode(encoding)) == WHOLE
    assert read(json.dumps(yaml.safe_load(WHOLE_TEXT), indent="\t").encode(encoding), "r.JSON") == WHOLE


def test_a_recipe_may_be_toml(read):
    text = "layers = [0, 2]\nint8 = true\n[[row_pruning]]\nmodules = 'a'\nkeep = 0.5\n[training]\nlr = 1e-4"
    rule = UnitPruning(modules=("a",), keep=0.5)
    assert read(text, "r.toml") == Recipe(layers=(0, 2), int8=True, row_pruning=(rule,), training={"lr": 1e-4})


def test_a_stored_recipe_is_written_as_it_was(tmp_path):
    stored = Path(__file__).parents[1] / "stored/0.1.0/packed" / "recipe.yaml"
    write_recipe(tmp_path / "recipe.yaml", read_recipe(stored))
    assert (tmp_path / "recipe.yaml").read_text() == stored.read_text()


def test_what_people_type(read):
    recipe = read("""
        Sparse-Pruning: {MODULES: query, keep: .5, method: TopK, block: 2:4, end: 010, excluded: }
        row_pruning:
        - &common {modules: a, keep: 0.5, start: 1_000}
        - {<<: *common, modules: b}
        head_pruning:
        int8: yes
        training: {lr: 1e-4, --batch-size: "16", No_Bias_Correction: on, seed: 3, dropout: ~}
    """)
    assert recipe == Recipe(
        sparse_pruning=(SparsePruning(modules=("query",), keep=0.5, method="topk", block="2:4", end=10),),
        row_pruning=tuple(UnitPruning(modules=(name,), keep=0.5, start=1000) for name in "ab"),
        int8=True,
        training={"lr": 0.0001, "batch_size": 16, "no_bias_correction": True, "seed": 3},
    )


BOMB = "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 30}]}}\n" for n in range(6))
OUR_FAULTS = [
    ("# nothing\n", "is empty"),
    ("- layers", "must map option names to values"),
    ("layers: [0\nint8: true", "not valid YAML at line 2"),
    ('row_pruning: {modules: "\\w"}', "patterns in single quotes"),
    ('a: "\\UFFFFFFFF"', "cannot be read"),
    (b"# caf\xe9\nint8: true", "in UTF-8"),
    ("#" * 1_000_001, "1,000,000 bytes"),
    ("- " * 2000, "nests too deeply"),
    ("a: &a [*a]", "recursive"),
    (BOMB, "more than 50,000 values"),
    ("[a]: 1", "not a name"),
    ("training: {<<: 3}", "no mapping into training"),
    ("rounds: [{steps: 1, steps: 2}]", "gives rounds[0].steps twice"),
    ("vocab_size: 1\nVocab-Size: 2", "Vocab-Size is given twice"),
    ("layer: [0]", "layer is not a known key. Did you mean layers?"),
    ("Row-Pruning: {modules: a, kep: 1}", "Row-Pruning.kep is not a known key. Did you mean keep?"),
    ("Row-Pruning: [{modules: a, Keep: 50}]", "Row-Pruning[0].Keep is 50, but it should be less than or equal to 1."),
    ("row_pruning: {modules: a}", "row_pruning.keep is missing"),
    ("row_pruning: {modules: [], keep: 1}", "modules is [], but it should not be empty"),
    ("row_pruning: {modules: a, keep: 1, related: '*.b'}", "related has *.b, which is no regular expression"),
    ("row_pruning: {modules: 'a{99999999999999999999}', keep: 1}", "no regular expression"),
    ("layers: 6", "layers is 6, but it should be a list"),
    ("layers: [0, -1]", "layers[1] is -1"),
    ({"vocab_size": True}, "vocab_size is true, but it should be a valid integer."),
    ("distillation: full", "distillation is full, but it must map keys to values"),
    ("distillation: {temperature: nan}", "temperature is nan, but it should be a finite number"),
    ("distillation: {soft_weight: [1, -1]}", "distillation.soft_weight[1] is -1"),
    ("distillation: {soft_weight: -1}", "distillation.soft_weight is -1"),
    ("distillation: {soft_weight: {a: 1}}", "distillation.soft_weight is {"),
    ("distillation: {soft_weight: [1, 2, 3]}", "one number or a pair"),
    ("distillation: {matches: {teacher: [1, 2], student: 1}}", "matches.teacher is a pair, which only fsp and nst"),
    ("distillation: {matches: {teacher: 1, student: 0, loss: attention_ce}}", "student is 0, the embedding"),
    ("distillation: {matches: {teacher: 1, student: 1, loss: attention_ce, first_only: on}}", "for hidden states"),
    ("sparse_pruning: {modules: a, keep: 1, start: 5, end: 4}", "end is 4, but it should be at least start"),
    ("sparse_pruning: {modules: a, keep: 1, block: 4:4}", "block is 4:4, but N:M needs"),
    ("sparse_pruning: {modules: a, keep: 1, block: 4}", "such as 4x1"),
    ("weight_quantization: {modules: a, bits: 4, start_bits: 2}", "start_bits is 2, but it should be at least bits"),
    ("weight_quantization: {modules: a, bits: 4, period: 2}", "does nothing without start_bits"),
    ("rounds: [{}, {heads: [1], widths: [1, 2]}]", "rounds[1] has heads for 1 layers and widths for 2"),
    ("training: {batchsize: 8}", "Did you mean batch_size?"),
    ("training: {workers: 2}", "training.workers is not a known key"),
    ("training: {LR: 0}", "training.LR is 0, but it should be greater than 0"),
    ("training: {lr: inf}", "finite"),
    ("training: {epochs: 1, steps: 2}", "epochs and steps, which exclude each other"),
]
DEEPSPEED_FAULTS = [
    ({"train_batch_size": 8, "compresion_training": {}}, "needs one compression_training"),
    (engine(row_pruning={}), "row_pruning is outside compression_training"),
    (engine(distillation={}), "distillation is a key of bertsmith's recipes"),
    (engine(fp16=True), "fp16 is true, but it must map"),
    (engine(fp16={"enabled": True}, bf16={"enabled": True}), "Enable one of them"),
    (engine(gradient_clipping=-1), "gradient_clipping is -1"),
    (engine(train_batch_size=32, train_micro_batch_size_per_gpu=5), "should be a multiple"),
    (reduction(), "layer_reduction.teacher_layer is missing"),
    (reduction(keep_number_layer=3, teacher_layer=[0, 1]), "keep_number_layer is 3, but teacher_layer names 2"),
    (config("row_prunning"), "Did you mean row_pruning?"),
    (config("row_pruning", {"dense": 1}, enabled=False), "different_groups.g.params.dense is not a known key"),
    (config("row_pruning", enabled="maybe"), "shared_parameters.enabled is maybe"),
    (config("row_pruning"), "row_pruning is enabled, but has no different_groups"),
    (config("sparse_pruning"), "has no different_groups"),
    (config("row_pruning", {}), "g.params.dense_ratio is missing"),
    (config("row_pruning", HALF, {"related_modules": [["("]]}), "g.related_modules has ("),
    (config("channel_pruning", HALF), "channel_pruning is for convolutions"),
    (config("weight_quantization", {"start_bits": 16, "target_bits": 16}), "g.params.target_bits is 16"),
    (config("weight_quantization", {"start_bits": 2, "target_bits": 4}), "at least target_bits, which is 4"),
    (config("weight_quantization", EIGHT_TO_FOUR, fp16_mixed_quantize=MIXED | {"quantize_change_ratio": 0}), "is 0"),
    (config("sparse_pruning", method="snip_momentum", schedule_offset_end=5), "schedule_offset, which is 1000"),
    (config("sparse_pruning", method="snip_momentum", block_pattern="4:2"), "block_pattern is 4:2"),
    (config("sparse_pruning", HALF, method="snip_momentum", dense_ratio=0.2), "that of shared_parameters is 0.2"),
]
JSON_FAULTS = [
    (" \n", "is empty"),
    ('{\n"fp16": {"enabled": Half_WANTED}}', "is a template. Fill in Half_WANTED on line 2"),
    ('{"int8": True}', "not valid JSON at line 1, column 10"),
    ('{"int8": true, "int8": false}', "gives int8 twice"),
    (b'{"\xe9": 1}', "in UTF-8"),
    ("[" * 100_000, "nests too deeply"),
]


def words(value):
    return value[:40] if isinstance(value, str) else ""


@pytest.mark.parametrize(("content", "message"), OUR_FAULTS + DEEPSPEED_FAULTS, ids=words)
def test_a_fault_is_named_with_its_place(read, content, message):
    assert message in refusal(read, content)


@pytest.mark.parametrize(("content", "message"), JSON_FAULTS, ids=words)
def test_faults_of_json(read, content, message):
    assert message in refusal(read, content, "r.json")


@pytest.mark.parametrize("name", ["missing.yaml", "."])
def test_what_is_no_file(tmp_path, name):
    with pytest.raises(InputError, match="cannot be read"):
        read_recipe(tmp_path / name)


DENSE = {"modules": ("dense",)}
TRANSLATIONS = [
    (
        config(
            "weight_quantization", EIGHT_TO_FOUR, schedule_offset=7, quantize_groups=3,
            quantization_type="asymmetric", rounding="stochastic", fp16_mixed_quantize=MIXED,
        ),
        WeightQuantization(
            **DENSE, start=7, bits=4, groups=3, symmetric=False, stochastic=True, start_bits=8, period=50, blend=0.1
        ),
    ),
    (
        config("weight_quantization", EIGHT_TO_FOUR, quantize_weight_in_forward=True, fp16_mixed_quantize=MIXED),
        WeightQuantization(**DENSE, bits=4),
    ),
    (
        config("weight_quantization", {"start_bits": 8, "target_bits": 4}, {"modules": None}),
        WeightQuantization(modules=(".",), bits=4, start_bits=8, period=1),
    ),
    (
        config("activation_quantization", {"bits": 4}, quantization_type="asymmetric", range_calibration="static"),
        ActivationQuantization(**DENSE, start=1000, bits=4, symmetric=False, static=True),
    ),
    (
        config("sparse_pruning", HALF, {"modules": ["*"]}, method="topk", block_pattern="2:4"),
        SparsePruning(modules=(".",), start=1000, keep=0.5, method="topk"),
    ),
    (
        config(
            "sparse_pruning", method="snip_momentum", dense_ratio=0.6, block_pattern="2:4", schedule_offset=2,
            schedule_offset_end=8, schedule_offset_stride=3, excluded_modules=["pooler"],
        ),
        SparsePruning(
            modules=(".",), start=2, keep=0.6, method="snip_momentum", block="2:4", end=8, stride=3,
            excluded=("pooler",),
        ),
    ),
    (
        config("sparse_pruning", HALF, method="snip_momentum"),
        SparsePruning(**DENSE, start=1000, keep=0.5, method="snip_momentum", block="4x1"),
    ),
    (
        config("row_pruning", HALF, {"related_modules": [["a", "b"], ["c"]]}, schedule_offset=0),
        UnitPruning(**DENSE, keep=0.5, related=("a", "b", "c")),
    ),
    (
        config("head_pruning", HALF, {"modules": "dense", "related_modules": ["query", "key"]}, num_heads=12),
        HeadPruning(**DENSE, start=1000, keep=0.5, method="topk", related=("query", "key"), num_heads=12),
    ),
]  # fmt: skip


@pytest.mark.parametrize(("content", "rule"), TRANSLATIONS)
def test_a_deepspeed_block_becomes_rules(read, content, rule):
    (name,) = content["compression_training"]
    assert read(content) == Recipe(**{name: (rule,)})


def test_layer_reduction(read):
    assert read(reduction(keep_number_layer=2, teacher_layer=[3, 1], module_name_prefix="x")) == Recipe(layers=(3, 1))


def test_a_disabled_block_does_nothing_whatever_its_values(read):
    assert read(reduction(enabled=False, keep_number_layer=3, teacher_layer=[])) == Recipe()
    assert read(config("channel_pruning", {"dense_ratio": 0}, {"modules": ["("]}, enabled=False)) == Recipe()


@pytest.mark.parametrize(
    ("total", "micro", "steps", "training"),
    [
        (32, 32, None, {"batch_size": 32}),
        (32, 8, None, {"batch_size": 32, "accumulate": 4}),
        (32, 8, 2, {"batch_size": 32, "accumulate": 2}),
        ("auto", 8, 3, {"batch_size": 24, "accumulate": 3}),
        (32, None, 2, {"batch_size": 32, "accumulate": 2}),
        ("auto", "auto", "auto", {}),
    ],
)
def test_batch_sizes(read, total, micro, steps, training):
    content = engine(train_batch_size=total, train_micro_batch_size_per_gpu=micro, gradient_accumulation_steps=steps)
    assert read(content).training == training


@pytest.mark.parametrize(
    ("fp16", "bf16", "precision"),
    [(True, None, "fp16"), (False, True, "bf16"), (False, None, "fp32"), (False, "auto", None), (None, None, None)],
)
def test_precision(read, fp16, bf16, precision):
    assert read(engine(fp16={"enabled": fp16}, bf16={"enabled": bf16})).training.get("precision") == precision


def test_what_is_ignored_is_listed_in_one_line(read, caplog):
    content = config("sparse_pruning", HALF, block_pattern="2:4") | {
        "zero_optimization": {"stage": 2},
        "gradient_clipping": 0,
        "optimizer": {"type": "Adam", "params": {"lr": 3e-5, "weight_decay": "auto", "eps": 1e-8}},
    }
    with caplog.at_level(logging.INFO, "bertsmith"):
        assert read(content).training == {"clip": 0.0, "lr": 3e-5}
    (line,) = caplog.messages
    assert line.endswith(
        ": zero_optimization, optimizer.type, optimizer.params.eps, "
        "compression_training.sparse_pruning.shared_parameters.block_pattern."
    )


def test_the_examples_of_the_manual(read):
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
    _, _, theirs, ours, distillation = re.findall("```(?:json|yaml)\n(.*?)```", page, re.DOTALL)
    assert read(theirs, "r.json") == read(ours)
    assert len(read(distillation).distillation.matches) == 3


def several(strategy, least=0):
    return st.lists(strategy, min_size=least, max_size=2).map(tuple)


counts, shares, factors = st.integers(0, 10**6), st.floats(0, 1, exclude_min=True), st.floats(0, 1e20)
weights = factors | st.tuples(factors, factors)
patterns = several(st.sampled_from(["null", "~", "", "1e3", "<<", "a: b", "#", r"\w+'", "é\x85\n", "[ab]"]), 1)
matches = st.builds(
    Match, teacher=counts | st.tuples(counts, counts), student=counts, loss=st.just("nst"), weight=weights
)
recipes = st.builds(
    Recipe,
    layers=st.none() | several(counts, 1),
    rounds=several(st.builds(Round, heads=st.none() | several(counts), steps=st.none() | counts), 1),
    weight_quantization=several(
        st.builds(WeightQuantization, modules=patterns, bits=st.integers(1, 8), blend=st.none() | shares)
    ),
    sparse_pruning=several(
        st.builds(SparsePruning, modules=patterns, keep=shares, block=st.sampled_from(["1x1", "4x1", "2:4"]))
    ),
    int8=st.none() | st.booleans(),
    distillation=st.builds(Distillation, soft_weight=weights, matches=st.none() | several(matches)),
    training=st.fixed_dictionaries({}, optional={"lr": shares, "seed": counts, "exchange": st.just("topk:0.01")}),
)


@quick
@given(recipe=recipes)
def test_what_is_written_reads_back(tmp_path, recipe):
    write_recipe(tmp_path / "recipe.yaml", recipe)
    assert read_recipe(tmp_path / "recipe.yaml") == recipe


def slots(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from slots(item)


ODD_VALUES = [None, True, 0, -1, 1e400, 10**400, "", "(", "auto", "\ud800", [], [None], [[1]], {}, {"\ud800": {}}]
SAMPLES = [yaml.safe_load(WHOLE_TEXT), *(content for content, _ in TRANSLATIONS + DEEPSPEED_FAULTS[3:9])]


@settings(quick, max_examples=15)
@given(random=st.randoms(use_true_random=True))
def test_damage_raises_only_input_errors(read, random):
    for content in deepcopy(SAMPLES):
        holder, key = random.choice(list(slots(content)))
        holder[key] = random.choice(ODD_VALUES)
        with suppress(InputError):
            read(content)
    text = bytearray(WHOLE_TEXT.encode())
    text[random.randrange(len(text))] = random.choice(b"\0\xff\t\n !&*:?[{'\"%-")
    with suppress(InputError):
        read(bytes(text))


@needs_data
@pytest.mark.parametrize(
    ("name", "layers", "bits_and_groups", "activations", "precision"),
    [
        ("ds_config", None, [], 0, "fp16"),
        ("ds_config_W1A8_Qgroup64_fp16", None, [(1, 64)], 1, "fp16"),
        ("ds_config_W1A8_Qgroup64_fp32", None, [(1, 64)], 1, "fp32"),
        ("ds_config_W1or2A8_Qgroup64_fp16", None, [(1, 64), (2, 64)], 1, "fp16"),
        ("XTC/ds_config_W1A8_Qgroup1_fp32", None, [(1, 1)], 1, "fp32"),
        ("XTC/ds_config_layer_reduction_fp16", (1, 3, 5, 7, 9, 11), [], 0, "fp32"),
        ("XTC/ds_config_layer_reduction_W1Q8_fp32", (1, 3, 5, 7, 9, 11), [(1, 1)], 1, "fp32"),
        ("ZeroQuant/ds_config_W8A8_Qgroup48_fp32", None, [(8, 48)], 1, "fp32"),
        ("ZeroQuant/ds_config_W48A8_Qgroup48_lkd_fp32", None, [(8, 48), (4, 48)], 1, "fp32"),
    ],
)
def test_published_configs(tmp_path, name, layers, bits_and_groups, activations, precision):
    recipe = read_recipe(Path(os.environ["BERTSMITH_DATA"], "deepspeed-configs", f"{name}.json"))
    assert recipe.layers == layers
    assert [(rule.bits, rule.groups) for rule in recipe.weight_quantization] == bits_and_groups
    assert [rule.bits for rule in recipe.activation_quantization] == [8] * activations
    assert recipe.sparse_pruning == recipe.row_pruning == recipe.head_pruning == ()
    assert recipe.training == {"batch_size": 32, "clip": 1.0, "precision": precision}
    write_recipe(tmp_path / "recipe.yaml", recipe)
    assert read_recipe(tmp_path / "recipe.yaml") == recipe


@needs_data
@pytest.mark.parametrize("name", ["ds_config_TEMPLATE.json", "ds_config_structural_pruning_TEMPLATE.json"])
def test_published_templates(name):
    with pytest.raises(InputError, match="Fill in BATCH_SIZE_PER_GPU on line 3"):
        read_recipe(Path(os.environ["BERTSMITH_DATA"], "deepspeed-configs", name))
