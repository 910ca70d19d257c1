import json
import re
import runpy
from pathlib import Path

import jsonschema
import pytest
import yaml

from coldchain.cli.schema import schema

TABLES = runpy.run_path(str(Path(__file__).with_name("option_tables.py")))
PAGE = TABLES["PAGE"].read_text()


@pytest.fixture
def validator(capsys):
    schema()
    printed = json.loads(capsys.readouterr().out)
    jsonschema.Draft202012Validator.check_schema(printed)
    return jsonschema.Draft202012Validator(printed)


def test_the_tables_are_current():
    assert TABLES["current_page"]() == PAGE, "Run `python tests/config/option_tables.py`."


def test_the_pages_configs_load(load, tmp_path):
    whole, defaults, extending = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "_defaults.yaml").write_text(defaults)
    assert load(whole).targets["phone"].max_memory == 250_000_000
    assert [(target.format, target.quantize) for target in load(extending).targets.values()] == [("tfjs", "float16")]


def test_the_pages_errors_are_the_real_ones(problems, digits):
    found = problems(digits.replace("checkpoint", "chekpoint").replace("uint8", "unit8"))
    assert "\n".join(found) in PAGE


def test_the_schema_takes_good_configs(validator, digits):
    nested = "inputs: {a: {b: {shape: [null, 3]}}}\nexamples: [a.npz, {images: photos, mean: 0.5}]\nx-shared: 1"
    whole, _, extending = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    for text in (digits, nested, whole, extending):
        validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("good", "bad"),
    [("uint8", "int8"), ("tfjs", "onnx"), ("max_error", "error"), ("float32", "real"), ("fetch", "go"), ("0.05", "-1")],
)
def test_the_schema_marks_mistakes(validator, digits, good, bad):
    assert not validator.is_valid(yaml.safe_load(digits.replace(good, bad)))
