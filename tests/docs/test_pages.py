"""What the manual names exists: links, config keys, library names, commands and flags."""

import dataclasses
import inspect
import re

import pytest

import instar
from instar import algorithms
from instar_services.config import Config, load_config
from manual import CLI, PAGES, README, ROOT, blocks, commands, parse, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
COMING_FROM = ROOT / "docs" / "coming-from.md"
CONFIG_KEYS = set(re.findall(r"^\| `(\w+\.\w+)` \|", (ROOT / "docs" / "configuration.md").read_text(), re.MULTILINE))
FILE_SUFFIXES = (".py", ".toml", ".json", ".jsonl", ".lock", ".sbatch")
# These look like config keys, but are a Run's attributes and the Helm chart's values.
OTHER_NAMES = {"run.config", "run.step", "bus.existingSecret"}


def anchors(page):
    """Returns the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def code_spans(text):
    return re.findall(r"`([^`\n]+)`", text)


def our_text(page):
    """Returns the page's prose without the peers' settings, which fill the first column of the tables that map them."""
    if page == COMING_FROM:
        return re.sub(r"^\|[^|]*", "", prose(page), flags=re.MULTILINE)
    return prose(page)


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_links_to_every_page():
    unlisted = [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in README.read_text()]
    assert not unlisted


@each_page
def test_config_keys_exist(page):
    sections = "|".join(Config.__struct_fields__)
    unknown = []
    for span in code_spans(our_text(page)):
        key = re.match(rf"(?:{sections})\.\w+", span)
        if key is None or key[0] in CONFIG_KEYS | OTHER_NAMES or span.endswith(FILE_SUFFIXES):
            continue
        is_method = key[0].startswith("run.") and hasattr(instar.Run, key[0].removeprefix("run."))
        if not is_method:
            unknown.append(span)
    assert not unknown


@each_page
def test_methods_exist(page):
    owners = {"policy": instar.Policy, "Policy": instar.Policy, "micro_batch": instar.MicroBatch, "instar": instar}
    calls = re.findall(rf"`({'|'.join(owners)})\.(\w+)\(", prose(page))
    assert not [f"{owner}.{name}" for owner, name in calls if not hasattr(owners[owner], name)]


@pytest.mark.parametrize(("module", "page"), [(instar, "library.md"), (algorithms, "algorithms.md")])
def test_the_reference_has_every_public_name(module, page):
    words = set(re.findall(r"\w+", " ".join(code_spans(prose(ROOT / "docs" / page)))))
    assert not set(module.__all__) - words


def test_the_reference_has_every_command_and_flag():
    text = prose(ROOT / "docs" / "commands.md")
    public = {name: command for name, command in CLI.commands.items() if not command.hidden}
    assert set(re.findall(r"^\| `instar ([\w-]+)", text, re.MULTILINE)) == public.keys()

    flags = set()
    for command in public.values():
        for parameter in command.params:
            if parameter.param_type_name == "option" and not parameter.hidden:
                flags.update(parameter.opts + parameter.secondary_opts)
    assert {span for span in code_spans(text) if span.startswith("-")} == flags


@each_page
def test_configs_load_and_commands_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for source in (README, ROOT / "docs" / "scaling.md", page):  # other pages use the configs of the first two
        for block in blocks(source):
            if block.language == "toml":
                path = tmp_path / (block.file_name or "unnamed.toml")
                path.write_text(block.code)
                load_config(path)

    makefile = (ROOT / "Makefile").read_text()
    for block in blocks(page):
        if block.language != "sh":
            continue
        for words in commands(block):
            if words[0] == "make":
                assert all(f"\n{target}:" in makefile for target in words[1:]), words
            elif words[0] == "instar":
                parameters = parse(words)
                if "config" in parameters:
                    load_config(tmp_path / parameters["config"], parameters["overrides"] or ())


def test_the_tour_starts_at_names_that_its_files_define():
    stops = re.findall(r"^\|[^|]*\]\((.*?)\) \|([^|]*)", prose(ROOT / "docs" / "code-tour.md"), re.MULTILINE)
    assert len(stops) > 10
    for path, names in stops:
        defined = re.findall(r"(?:def|class) (\w+)", (ROOT / "docs" / path).read_text())
        assert not set(re.findall(r"\w+", names)) - set(defined), path


def test_trl_has_the_settings_that_are_mapped():
    from trl import GRPOConfig, GRPOTrainer

    settings = {field.name for field in dataclasses.fields(GRPOConfig)}
    settings.update(inspect.signature(GRPOTrainer.__init__).parameters)
    section = prose(COMING_FROM).partition("\n## TRL\n")[2].partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE))
    mapped = {span.partition("=")[0] for span in code_spans(first_column)}
    assert mapped and not mapped - settings
