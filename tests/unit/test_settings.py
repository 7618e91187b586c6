import json
import re
from random import Random

import pytest
import yaml

from pipeline.errors import InputError
from pipeline.settings import Settings, SettingsOverrides
from pipeline.settings.files import KEYS, PROFILES, flatten_settings
from pipeline.settings.limits import SETTING_LIMITS
from tests.support import ROOT


def resolve_params_text(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "mine.yaml"
    path.write_bytes(text.encode(encoding))
    return SettingsOverrides.read(path).resolve_settings("cpu")


def test_precedence_is_options_then_file_then_base(tmp_path):
    (tmp_path / "p.yaml").write_text("base: paper-2020\nseed: 1\nsearch: {population: 7, sample: 3}")
    settings = SettingsOverrides.read(tmp_path / "p.yaml", "search.sample=2 seed=2", seed=3).resolve_settings("cpu")
    assert (settings.search.generations, settings.search.population, settings.search.sample) == (1000, 7, 2)
    assert settings.seed == 3


def test_the_documented_profiles_exist():
    assert set(PROFILES) == {
        "demo",
        "cpu",
        "gpu",
        "cpu-scratch",
        "gpu-scratch",
        "cpu-elastic",
        "gpu-elastic",
        "paper-2019",
        "paper-2020",
        "paper-2020-cifar100",
    }
    for name in ("demo", "cpu-elastic", "gpu-elastic"):
        settings = SettingsOverrides.read(name).resolve_settings("cpu")
        assert (settings.space.kind, settings.search.strategy) == ("elastic", "guided")
        assert settings.budget.limits


def test_the_paper_profiles_hold_the_published_values():
    paper_2020 = SettingsOverrides.read("paper-2020-cifar100").resolve_settings("cpu")
    assert (
        paper_2020.space.growth,
        paper_2020.search.population,
        paper_2020.search.sample,
        paper_2020.search.children_per_generation,
    ) == (
        (36,),
        100,
        10,
        1,
    )
    assert (paper_2020.search.epochs, paper_2020.search.weight_decay, paper_2020.search.init) == (2, 1e-4, "uniform")
    paper_2019 = SettingsOverrides.read("paper-2019").resolve_settings("cpu")
    assert (
        paper_2019.search.generations,
        paper_2019.search.children_per_generation,
        paper_2019.search.epochs,
        paper_2019.retrain.epochs,
    ) == (
        50,
        10,
        25,
        300,
    )
    assert not paper_2019.budget.limits


@pytest.mark.parametrize(
    ("text", "count"), [("250k", 250_000), ("15M", 15_000_000), ("1.5g", 1_500_000_000), ("2e5", 200_000)]
)
def test_counts_take_suffixes(text, count):
    assert SettingsOverrides.read(set=f"budget.macs={text}").resolve_settings("cpu").budget.macs == count


def test_a_given_budget_or_length_replaces_the_profiles():
    settings = SettingsOverrides.read(set="budget.params=250k retrain.epochs=500").resolve_settings("cpu")
    assert settings.budget.limits == {"params": 250_000}
    assert settings.retrain.count_steps(45_000, 64) == 500 * 703
    assert not SettingsOverrides.read(set="space.kind=ops").resolve_settings("cpu").budget.limits
    assert not SettingsOverrides.read(set="budget.macs=none").resolve_settings("cpu").budget.limits


@pytest.mark.parametrize(
    "text", ["space.growth=[4, 8] seed=3", "space.growth=4,8, seed=3", " space.growth = 4, 8\nseed=3 "]
)
def test_assignments_accept_any_separator(text):
    settings = SettingsOverrides.read(set=text).resolve_settings("cpu")
    assert (settings.space.growth, settings.seed) == ((4, 8), 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_accept_windows_encodings_and_line_endings(tmp_path, encoding):
    text = "# größe\r\nsearch:\r\n  weight_decay: 1e-4\r\nspace.depth: 3\r\nbudget:\r\n"
    settings = resolve_params_text(tmp_path, text, encoding)
    assert (settings.search.weight_decay, settings.space.depth) == (1e-4, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("search: {generatons: 3}", "Did you mean search.generations"),
        ("serch: {population: 3}", "Did you mean search.population"),
        ("epochs: 3", "retrain.epochs"),
        ("base: paper2020", "Did you mean paper-2020"),
        ("seed: 1\nseed: 2", "seed is given twice"),
        ("search: {population: 0}", "search.population"),
        ("budget: {macs: lots}", "budget.macs: write a count"),
        ("space: {kind: ops, growth: [8, 12]}", "space.growth takes one value"),
        ("space: {kind: ops, kernels: [3]}", "space.kernels is not a gene of the ops space"),
        ("space: {growth: [8, 8]}", "space.growth: a choice is listed twice"),
        ("space: {capabilities: [scaling], batch_norm: false}", "asks for scaling, but space.batch_norm is off"),
        ("space: {capabilities: [nonlinear], activation: none}", "asks for nonlinear"),
        ("space: {capabilities: [regularization], batch_norm: no}", "asks for regularization"),
        ("space: {depth: 3, interfaces: [[1], [1, 1]]}", "space.interfaces has 2 rows"),
        ("space: {interfaces: [[1, 1], [1, 1]]}", "row 1 lets layer 1 read itself or a later layer"),
        ("space: {interfaces: [[1], [0, 0]]}", "layer 2 with no input"),
        ("seed: !!python/object/apply:os.getpid []", "not plain YAML"),
        ("- 1", "must hold settings"),
        ("#" * 100_001, "too large"),
        ("base: no", "base must be the name of a profile"),
        ("seed: 1\n---\naugment: no", "has 2 YAML documents"),
        ("search: {<<: 3}", "search has a `<<` whose value is not a mapping"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_the_key_and_the_reason(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        resolve_params_text(tmp_path, text)


def test_resume_changes_only_the_keys_that_are_not_fixed():
    stored = SettingsOverrides.read("demo", "search.steps=9 space.depth=3").resolve_settings("cpu")
    longer = SettingsOverrides.read(set="search.generations=99").resolve_for_resume(stored, ("space.",))
    assert flatten_settings(longer) == flatten_settings(stored) | {"search.generations": 99}
    with pytest.raises(InputError, match=r"space\.kind is elastic .* cannot become ops"):
        SettingsOverrides.read("paper-2020").resolve_for_resume(stored, ("space.",))
    merged = SettingsOverrides.read("paper-2020").resolve_for_resume(stored, ("space.",), lenient=True)
    assert (merged.space, merged.retrain.epochs, merged.retrain.steps) == (stored.space, 300, None)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("search.generations", "010", 10),
        ("search.generations", "08", 8),
        ("search.generations", "0x10", 16),
        ("search.generations", "0o10", 8),
        ("search.generations", "1_000", 1000),
        ("search.generations", "1e3", 1000),
        ("search.generations", "'010'", 10),
        ("search.weight_decay", "!!float 1e-4", 1e-4),
        ("search.shift", ".25", 0.25),
        ("budget.macs", "1.5e+7", 15_000_000),
        ("space.growth", "[010, 012]", [10, 12]),
        ("space.growth", "010,012", [10, 12]),
        ("augment", "off", False),
        ("augment", "No", False),
        ("search.distort", "on", True),
        ("search.distort", "YES", True),
        ("search.warmup", "off", 0),
        ("search.clip", "~", None),
    ],
)
def test_scalars_have_their_usual_meaning_in_files_and_assignments(tmp_path, key, text, expected):
    assert flatten_settings(resolve_params_text(tmp_path, f"{key}: {text}"))[key] == expected
    assert flatten_settings(SettingsOverrides.read(set=f"{key}={text}").resolve_settings("cpu"))[key] == expected


def test_no_break_spaces_are_read_as_spaces(tmp_path):
    text = "search:\n  population: 7".replace(" ", "\N{NO-BREAK SPACE}")
    assert resolve_params_text(tmp_path, text).search.population == 7


def make_alias_bomb(level_template):
    levels = [level_template.format(level, ", ".join([f"*a{level - 1}"] * 9)) for level in range(1, 12)]
    return f"[&a0 {{k: 1}}, {', '.join(levels)}]"


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("seed", "2024-13-45", "valid integer.*2024-13-45"),
        ("seed", "2024-01-02", "valid integer.*2024-01-02"),
        ("checkpoint_seconds", "1:30", "valid number.*1:30"),
        ("checkpoint_seconds", ".inf", "valid number"),
        ("search.weight_decay", "on", "takes a number"),
        ("space.growth", "[yes, 4]", "takes a number"),
        ("seed", "{a: 1}", "not a mapping"),
        ("seed", "!!timestamp 2024-13-45", "not plain YAML"),
        ("seed", "&a [*a]", "refers to itself"),
        ("seed", "{[1]: 1}", "as a key"),
        ("search", "3", "is a section"),
        ("space.interfaces", make_alias_bomb("&a{} [{}]"), "limit of 10,000 YAML nodes"),
        ("space.interfaces", make_alias_bomb("&a{} {{<<: [{}]}}"), "limit of 10,000 YAML nodes"),
        ("space.growth", "[" * 50_000, "limit of 10 levels"),
        ("seed", "9" * 5000, "limit of 4,000 characters"),
        ("budget.macs", "1e99", "limit of 200,000,000,000"),
        ("budget.macs", "9" * 400, "limit of 200,000,000,000"),
        ("budget.macs", "9" * 400 + "k", "write a count"),
        ("budget.params", "501M", "limit of 500,000,000"),
        ("budget.latency_ms", "1e99", "limit of 60,000"),
        ("search.sample", "1e12", "limit of 10,000"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_value_is_refused_with_its_key_in_files_and_assignments(tmp_path, key, text, message):
    with pytest.raises(InputError, match=f"{key}.*{message}"):
        resolve_params_text(tmp_path, f"{key}: {text}")
    with pytest.raises(InputError, match=f"{key}.*{message}"):
        SettingsOverrides.read(set=f"{key}={text}").resolve_settings("cpu")


@pytest.mark.parametrize("key", ["base", "unknown", "<<"])
def test_an_alias_bomb_outside_the_settings_is_refused(tmp_path, key):
    with pytest.raises(InputError, match=f"{key} exceeds the limit of 10,000 YAML nodes"):
        resolve_params_text(tmp_path, f"{key}: {make_alias_bomb('&a{} [{}]')}")


def test_assignments_past_the_length_limit_are_refused():
    with pytest.raises(InputError, match="--set has 140,000 characters, and the limit is 100,000"):
        SettingsOverrides.read(set="seed=1 " * 20_000)


def test_merged_keys_yield_to_explicit_keys_and_to_earlier_merges(tmp_path):
    text = "search: &recipe {epochs: 3, batch_size: 32, shift: 0.25}\nfinalists: &length {epochs: 5}\n"
    retrain = resolve_params_text(tmp_path, text + "retrain: {batch_size: 8, <<: [*length, *recipe]}").retrain
    assert (retrain.epochs, retrain.batch_size, retrain.shift) == (5, 8, 0.25)


def test_the_largest_interfaces_matrix_is_within_the_limits(tmp_path):
    rows = [[int(source <= layer) for source in range(64)] for layer in range(64)]
    settings = resolve_params_text(tmp_path, yaml.safe_dump({"space": {"interfaces": rows}}))
    assert flatten_settings(settings)["space.interfaces"] == rows


@pytest.mark.parametrize("name", PROFILES)
def test_dumped_settings_are_read_back_unchanged(tmp_path, name):
    settings = SettingsOverrides.read(name).resolve_settings("cpu")
    assert resolve_params_text(tmp_path, yaml.safe_dump(settings.model_dump(mode="json"))) == settings


@pytest.mark.parametrize("key", KEYS)
def test_no_setting_accepts_a_huge_number(key):
    with pytest.raises(InputError, match=key):
        SettingsOverrides.read(set=f"{key}=1e99").resolve_settings("cpu")


def test_corrupted_files_raise_only_input_errors(tmp_path):
    random, original = Random(0), PROFILES["demo"].read_text()
    fragments = [*"[]{}:,&*!|>'\"%?-#\t\n\0", "<<: ", "&a ", "*a", "---\n", '"\\UFFFFFFFF"', "!!set ", "1e999", ": ~"]
    refusal_count = 0
    for _ in range(200):
        index = random.randrange(original.index("\n"), len(original))
        try:
            resolve_params_text(tmp_path, original[:index] + "".join(random.sample(fragments, 2)) + original[index:])
        except InputError:
            refusal_count += 1
    assert refusal_count > 100


def test_stored_settings_past_a_limit_can_be_resumed():
    stored = Settings.model_validate_json(json.dumps({"budget": {"macs": 10**99}}))
    assert SettingsOverrides.read(set="search.generations=99").resolve_for_resume(stored, ()).budget.macs == 10**99


def test_a_value_past_a_limit_is_refused_as_soon_as_it_is_read():
    with pytest.raises(InputError, match=r"search\.sample exceeds the limit"):
        SettingsOverrides.read(set="search.sample=10001")


def list_documented_settings():
    """Return the dotted key, default and description of each row of the `<!-- keys: SECTIONS -->` tables."""
    text = "\n".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))
    return [
        (f"{section.strip()}.{name}".lstrip("."), default.strip(), description)
        for sections, table in re.findall(r"<!-- keys:(.*?)-->\n((?:\|.*\n)+)", text)
        for section in sections.split(",")
        for name, default, description in re.findall(r"^\| `(\w+)` \|(.*?)\| (.*) \|$", table, re.M)
    ]


def test_the_docs_list_each_setting_once():
    assert sorted(key for key, _, _ in list_documented_settings()) == sorted(KEYS)


def test_the_docs_give_each_settings_default_and_description():
    for key, default, description in list_documented_settings():
        section, _, name = key.rpartition(".")
        field = (Settings.model_fields[section].annotation if section else Settings).model_fields[name]
        documented_default = yaml.safe_load(default)
        if isinstance(field.default, tuple):
            documented_default = tuple(documented_default.split(", "))
        assert (key, documented_default, description) == (key, field.default, field.description)


def test_the_docs_give_each_settings_limit():
    rows = re.findall(r"^\| (`.*`) \| ([\de,]+) \|$", (ROOT / "docs/settings.md").read_text(), re.M)
    limits = {key.strip("`"): float(limit.replace(",", "")) for keys, limit in rows for key in keys.split(", ")}
    assert SETTING_LIMITS.items() <= limits.items()
