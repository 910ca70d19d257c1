import random
import re

import pytest

from coldchain.config import loading
from coldchain.core.errors import ConfigError


@pytest.mark.parametrize(
    ("good", "bad", "line", "words"),
    [
        ("checkpoint", "chekpoint", 3, "Unknown key 'chekpoint'. Did you mean 'checkpoint'?"),
        ("  model:", "  modle:", 4, "Did you mean 'model'?"),
        ("examples", "exampels", 7, "Did you mean 'examples'?"),
        ("name:", "Name:", 1, "Did you mean 'name'?"),
        ("quantize: uint8", "quantization: uint8", 9, "Did you mean 'quantize'?"),
        ("stages:", "stage: &unused", 14, "Did you mean 'stages'?"),
        ("stages:", "max_error: 1\nstages:", 14, "It is an option of each target."),
        ("stages:", "colour:\nstages:", 14, "Unknown key 'colour'."),
        ("format: tfjs", "format:tfjs", 9, "Put a space after the colon."),
        ("uint8}", "uint8, bigquery: a.b.c}", 9, "It is an option of a `tflite` target"),
        ("fetch", "fecth", 15, "'fecth' is not valid here. Did you mean 'fetch'?"),
        ("tfjs", "tf.js", 9, "'tf.js' is not valid here. Did you mean 'tfjs'?"),
        ("uint8", "int8", 9, "'int8' is not valid here. Did you mean 'uint8'?"),
        ("float32", "flaot32", 6, "Did you mean 'float32'?"),
        ("format: tfjs, ", "", 9, "The key 'format' is missing."),
        ("retries: 5", "retries: true", 15, "'true' is not a whole number."),
        ("retries: 5", "retries: -1", 15, "It must be at least 0."),
        ("0.05", "[1]", 10, "A list is not a number"),
        ("0.05", ".nan", 10, "'.nan' is not a number"),
        ("0.05", "1e999", 10, "'1e999' is not a finite number"),
        ("0.05", "0.05, max_size: '1,5GB'", 10, "'1,5GB' is not a size"),
        ("0.05", "0.05, min_accuracy: 0.9", 10, "'min_accuracy' needs 'labels'"),
        ("600", "2 weeks", 15, "'2 weeks' is not a time"),
        ("batch", "-2", 6, "shape[0]: '-2' is not a dimension"),
        ("{shape: [batch, 28, 28, 1], dtype: float32}", "[1, 28]", 6, "For example: `x: {shape:"),
        ("name: digits", "name: ../up", 1, "'../up' would leave its folder"),
        ("name: digits", "name: ..", 1, "'..' would leave its folder"),
        ("name: digits", "name: a?b", 1, "'a?b' has '?'"),
        ("name: digits", 'name: "a\\eb"', 1, r"'a\x1bb' cannot name a folder"),
        ("web:", "/tmp/web:", 9, "'/tmp/web' would leave its folder"),
        ("web:", "PHONE:", 10, "'phone' would collide with 'PHONE'"),
        ("web:", "Manifest.json:", 9, "would collide with 'manifest.json'"),
        ("web:", "phone:", 10, "The key 'phone' is repeated (first on line 9)"),
        ("models.py:small_cnn", "models.py", 4, "Write FILE.py:NAME"),
        ("  model: models.py:small_cnn\n", "", 2, "Add 'model'"),
        ("checkpoint: runs/7", "keras: m.keras", 3, "Keep 'model' or 'keras'."),
        ("model: models.py:small_cnn", "saved_model: m", 3, "'checkpoint' goes with 'model'"),
        ("inputs:\n  x:", "x-inputs:\n  x:", 4, "A JAX model needs 'inputs'"),
        ("examples: digits.npz", "", 10, "'int8' is calibrated on real inputs. Add 'examples'"),
        ("0.05", "0.05, bigquery: my-project.digits", 10, "project.dataset.model"),
        ("0.05}\npublish:\n  to: gs://", "0.05, bigquery: p.d.m}\npublish:\n  to: ", 10, "only from Cloud Storage"),
        ("gs://", "gs:/", 12, "Start it with 'gs://'"),
        ("gs://bucket", "${UNSET}", 12, "The environment variable UNSET has no value."),
        ("uint8", "${UNSET}", 9, "The environment variable UNSET has no value."),
        ("gs://bucket", "${oc.env:HOME}", 12, "'${oc.env:HOME}' is not a reference."),
        ("0 3 * * *", "0 25 * * *", 13, "'0 25 * * *' is not a cron line (bad hour)"),
        ("0 3 * * *", "0 3 31 2 *", 13, "is not a cron line"),
        ('"0 3 * * *"', "*/5 * * * *", 13, "in quotes"),
        ("UTC", "Europe/Pariss", 13, "Did you mean 'Europe/Paris'?"),
        ("UTC", "../UTC", 13, "is not an IANA time zone"),
        ("  model", "\tmodel", 4, "Indent with spaces"),
        ("uint8}", "uint8", 9, "This is not valid YAML"),
        ("runs/7", "*run", 3, "'*run' needs an anchor"),
        ("runs/7", "&loop [*loop]", 3, "'*loop' needs an anchor"),
        ("runs/7", "!!python/name:os.getcwd runs", 3, "The tag '!!python/name:os.getcwd' is not supported"),
        ("runs/7", "é\0", 3, "control character"),
        ("stages:", "---\nstages:", 15, "A file holds one config."),
        ("stages:", "extends: digits.yaml\nstages:", 14, "extends itself"),
        ("stages:", "extends: gone.yaml\nstages:", 14, "There is no config 'gone.yaml'."),
    ],
)
def test_one_mistake_gives_one_message(problems, digits, good, bad, line, words):
    assert good in digits
    [message] = problems(digits.replace(good, bad))
    assert message.startswith(f"digits.yaml:{line}: ")
    assert words in message


def test_all_problems_come_at_once_in_file_order(problems, digits, tmp_path):
    (tmp_path / "_shared.yaml").write_text("\nstages: {publish: {retries: few}}")
    text = digits.replace("name: digits", "name: ../up").replace("tfjs", "tfsj, max_eror: 1").replace("web:", "Phone:")
    found = problems(text + "name: again\nextends: _shared.yaml", "schedule.timezone=Mars")
    places = ["--set schedule.timezone", "_shared.yaml:2", *(f"digits.yaml:{line}" for line in (1, 9, 9, 10, 16))]
    assert [message.partition(": ")[0] for message in found] == places


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("name", "--set name: Write KEY.PATH=VALUE"),
        ("targets..format=tfjs", "--set targets..format: Write KEY.PATH=VALUE"),
        ("targets.web.quantise=none", "--set targets.web.quantise: Unknown key 'quantise'. Did you mean 'quantize'?"),
        ("targets.wbe.quantize=none", "--set targets.wbe.quantize: The key 'format' is missing. Did you mean 'web'?"),
        ("inputs.x.shape.9=1", "--set inputs.x.shape.9: inputs.x.shape is a list of 4, with no item '9'."),
        ("inputs.x.shape=[1,", "--set inputs.x.shape: This is not valid YAML"),
    ],
)
def test_bad_overrides(problems, digits, override, message):
    [found] = problems(digits, override)
    assert found.startswith(message)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "This file is empty."),
        ("```yaml\nname: a\n```", "Remove the Markdown fence."),
        ("- a\n- b", "This file is not a mapping."),
        ("name: a\n# modèle".encode("cp1252"), "digits.yaml:2: This is not UTF-8 text."),
        ("#" * 1_000_001, "at most 1,000,000 bytes"),
        ("a: " + "[" * 400_000, "at most 32 levels"),
        ("a: [" + "1," * 400_000 + "]", "at most 20,000 keys and values"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)), "aliases expanded"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "at most 32 levels"),
        (f"a: &a {'x' * 400_000}\nb: [*a, *a]", "aliases expanded"),
    ],
    ids=["empty", "fence", "list", "cp1252", "large", "deep", "wide", "alias bomb", "deep aliases", "long aliases"],
)
def test_files_that_are_refused_whole(problems, content, words):
    [message] = problems(content)
    assert words in message


def test_files_that_extend_each_other_many_times_over_are_refused(problems, tmp_path):
    for level in range(30):
        (tmp_path / f"{level}.yaml").write_text(f"extends: [{level + 1}.yaml, {level + 1}.yaml]")
    assert "at most 16 files" in problems("extends: 0.yaml")[0]


def test_a_flood_of_problems_is_cut_short(problems):
    found = problems("".join(f"key{number}: 1\n" for number in range(5000)))
    assert (len(found), found[-1]) == (51, "... and more.")


def test_a_missing_file_suggests_its_neighbour(load):
    load()
    with pytest.raises(ConfigError, match=r"There is no config 'digit\.yaml'\. Did you mean 'digits\.yaml'\?"):
        loading.load("digit.yaml")


def test_messages_do_not_show_what_the_environment_holds(problems, digits, monkeypatch):
    monkeypatch.setenv("VALUE", "hunter/22")
    options = ("name", "source.model", "targets.web.quantize", "targets.web.max_size", "schedule.cron")
    found = problems(digits, *(f"{option}=${{VALUE}}" for option in options), "publish=https://me:hunter22@host/x")
    assert len(found) == 6
    assert not any("hunter" in message for message in found)


def test_any_damage_gives_a_config_or_located_problems(load, digits):
    pieces = [
        "null",
        "[]",
        "{}",
        "[[a]]",
        "{a: {b: c}}",
        "''",
        "*a",
        "&a ",
        "<<",
        "${",
        "\n",
        ":",
        "- ",
        "?",
        "\t",
        "0",
    ]
    pieces += ["extends", "examples", "entry_points", "shape", "args", "outputs", "1e99", '"\\0"', "~x/", "é"]
    generator, words = random.Random(0), re.split(r"(\{.*?\}|[\w./]+)", digits)
    refused = 0
    for _ in range(1500):
        damaged = re.split(r"([\w./]+)", digits) if generator.random() < 0.5 else list(words)
        for _ in range(generator.randint(1, 3)):
            damaged[generator.randrange(1, len(damaged), 2)] = generator.choice(pieces)
        try:
            load("".join(damaged))
        except ConfigError as error:
            refused += 1
            assert all(re.match(r"digits\.yaml:\d+: ", line) for line in str(error).splitlines())
    assert 1000 < refused < 1500
