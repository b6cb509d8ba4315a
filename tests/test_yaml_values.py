"""Scalars in YAML files and in --set are read by the expected type, and never as YAML 1.1 does."""

import pytest

from verifier import InputError, Settings
from verifier.audit.schema import Audit
from verifier.cli.options import parse_pairs
from verifier.jobs.schema import Comparison, Job
from verifier.spec.parsers.yaml_property import WrittenProperty
from verifier.validation import read_yaml

INSTANCES = "instances: [{include: a.csv}]\n"
BOX = "box: [[0, 1]]\nensure: y[0] < 1\n"


@pytest.fixture
def parse_file(tmp_path):
    def write_and_read(model, text):
        (tmp_path / "file.yaml").write_text(text)
        return read_yaml(model, tmp_path / "file.yaml")

    return write_and_read


@pytest.mark.parametrize(
    "name", ["3.10", "010", "1e3", "1:30", "no", "On", "true", "2026-01-02", "0x1F", "1_0", "8/255"]
)
def test_names_and_keys_keep_their_spelling(parse_file, name):
    assert parse_file(WrittenProperty, f"{BOX}name: {name}").name == name
    comparison = parse_file(Comparison, f"{INSTANCES}title: {name}\nvariants:\n  {name}: {{}}")
    assert (comparison.title, list(comparison.variants)) == (name, [name])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("8/255", 8 / 255), ("'8 / 255'", 8 / 255), ("010", 10), ("1e-3", 0.001), (".5", 0.5)],
)
def test_numbers_are_decimal_or_fractions(parse_file, text, expected):
    written = parse_file(WrittenProperty, f"robustness: {{points: a.csv, radius: [{text}]}}")
    assert written.robustness.radius == [expected]


@pytest.mark.parametrize("text", ["yes", "true", "off", "1:30", "0x10", "2026-01-02", "1/0"])
def test_other_spellings_are_not_numbers(parse_file, text):
    with pytest.raises(InputError, match=r"yaml:2: timeout: .*valid number"):
        parse_file(Job, f"{INSTANCES}timeout: {text}")
    with pytest.raises(InputError, match=r"seed: .*valid integer"):
        Settings().with_changes(parse_pairs([f"seed={text}"]))


def test_settings_read_the_same_in_a_file_and_in_set(parse_file):
    values = {
        "attack": "no",
        "repair": "On",
        "seed": "010",
        "node_budget": "1e3",
        "part": "[0, 02]",
    }
    options = {"presolve": "off", "mip_max_nodes": "1e6", "output_flag": "true", "gap": "1e-2"}
    lines = [f"  {key}: {text}" for key, text in values.items()] + ["  solver_options:"]
    lines += [f"    {key}: {text}" for key, text in options.items()]
    pairs = [f"{key}={text}" for key, text in values.items()]
    pairs += [f"solver_options.{key}={text}" for key, text in options.items()]
    expected = Settings(
        attack=False,
        repair=True,
        seed=10,
        node_budget=1000,
        part=(0, 2),
        solver_options={
            "presolve": "off",
            "mip_max_nodes": 10**6,
            "output_flag": True,
            "gap": 0.01,
        },
    )
    job = parse_file(Job, INSTANCES + "settings:\n" + "\n".join(lines))
    assert repr(Settings(**job.settings)) == repr(expected)
    assert repr(Settings().with_changes(parse_pairs(pairs))) == repr(expected)


def test_list_of_values_to_vary_has_the_type_of_its_setting():
    matrix = parse_pairs(["attack=[on,no]", "seed=[010,1]", "part=[[0,2],[1,2]]", "threads=[null]"])
    assert matrix == {
        "attack": [True, False],
        "seed": [10, 1],
        "part": [[0, 2], [1, 2]],
        "threads": [None],
    }


def test_alias_is_read_by_the_type_at_each_use(parse_file):
    text = """title: &version 3.10
timeout: *version
settings: &common {attack: off, seed: 1}
instances: [{include: a.csv, settings: {<<: *common, seed: 2}}]"""
    comparison = parse_file(Comparison, text)
    assert (comparison.title, comparison.timeout) == ("3.10", 3.1)
    assert comparison.instances[0].settings == {"attack": False, "seed": 2}


def test_audit_may_name_signals_on_and_off(parse_file):
    text = """inputs: {on: {range: [-pi, 010]}}
outputs: {off: }
requirements: [{name: 1.10, then: off <= 1, map: no}]"""
    audit = parse_file(Audit, text)
    assert (audit.inputs["on"].range[1], list(audit.outputs)) == (10, ["off"])
    assert (audit.requirements[0].name, audit.requirements[0].map) == ("1.10", False)


@pytest.mark.parametrize(
    ("text", "message"), [("name: !env HOME", "tag '!env'"), ("[a]: b", "key must be a string")]
)
def test_unsupported_yaml_is_an_input_error(parse_file, text, message):
    with pytest.raises(InputError, match=f"yaml:3: .*{message}"):
        parse_file(WrittenProperty, BOX + text)
