"""The help for steps and the JSON Schema agree with the parser, and with each other."""

import json
import re

import jsonschema
import pytest
import yaml
from harness import ROOT, graftfs, random_bf16, refusal, write_model, write_recipe
from released.cases import CASES


@pytest.fixture(scope="module")
def schema():
    found = json.loads(graftfs("schema").stdout)
    jsonschema.Draft7Validator.check_schema(found)
    return jsonschema.Draft7Validator(found)


@pytest.fixture(scope="module")
def helps():
    names = re.findall(r"^(\w+)  ", graftfs("steps").stdout, re.M)
    return {name: graftfs("steps", name).stdout for name in names}


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", {"a.weight": random_bf16(0, 4, 4)}, config={})


def test_it_accepts_the_examples_and_the_released_recipes(schema):
    examples = [yaml.safe_load(path.read_text()) for path in (ROOT / "examples").glob("*.yaml")]
    assert examples
    for recipe in [*examples, *CASES.values()]:
        schema.validate(recipe)


def test_it_accepts_every_recipe_in_the_manual(schema):
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    blocks = [b for page in pages for b in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)]
    assert len(blocks) >= 10
    for block in map(yaml.safe_load, blocks):
        schema.validate({"from": block} if "merge_method" in block else block)


@pytest.mark.parametrize(
    "recipe",
    [
        {"form": "model"},
        {"views": {"a": {}}, "steps": []},
        {"from": {"path": "model", "pin": "sums"}},
        {"from": "model", "output": {"container": "zip"}},
        {"from": "model", "steps": [{"strpi": "*"}]},
        {"from": "model", "steps": [{"strip": "*", "keep": "*"}]},
        {"from": "model", "steps": ["cast"]},
        {"from": "model", "steps": [{"cast": "f8"}]},
        {"from": "model", "steps": [{"quantize": {"scheme": "fp8", "group": 32}}]},
        {"from": "model", "steps": [{"resize": {"tensors": "*"}}]},
        {"from": "model", "steps": [{"resize": {"tensors": "*", "size": "large"}}]},
        {"from": "model", "steps": [{"rename": ["a", "b"]}]},
    ],
    ids=json.dumps,
)
def test_it_refuses_what_the_program_refuses(schema, model, tmp_path, recipe):
    assert not schema.is_valid(recipe)
    assert "recipe.json" in refusal("plan", write_recipe(tmp_path / "recipe.json", recipe))


@pytest.mark.parametrize(
    "step",
    [
        {"dequantize": None, "optional": True},
        {"strip": {"tensors": "b.*", "optional": True}},
        {"rename": {"b.*": "c.*", "optional": True}},
        [[{"cast": "float16"}], None],
    ],
    ids=json.dumps,
)
def test_it_accepts_the_rarer_forms_that_the_program_accepts(schema, model, tmp_path, step):
    recipe = {"from": {"path": "model"}, "steps": step, "output": None}
    schema.validate(recipe)
    graftfs("plan", write_recipe(tmp_path / "recipe.json", recipe))


def test_help_shows_a_valid_example_and_the_keys_that_the_parser_takes(schema, helps, model):
    assert {"graft", "expect"} <= set(helps)
    for name, text in helps.items():
        [example] = re.findall(r"^  (- .*)", text, re.M)
        schema.validate({"steps": yaml.safe_load(example)})
        keys = set(re.findall(r"^  (\w+)  ", text, re.M)) - {"optional"}
        if keys:
            message = refusal("plan", model, "--step", json.dumps({name: {"?" * 40: 1}}))
            assert set(re.search("expected one of ([^;\n]*)", message)[1].split(", ")) == keys


def test_a_misspelt_step_gets_a_suggestion():
    assert "did you mean 'quantize'" in refusal("steps", "quantise")
