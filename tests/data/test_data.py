"""Prompts as people save them, and the order in which a run takes them."""

import collections
import csv
import gzip
import io
import itertools
import json

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instar import InstarError, Mix, Prompt, read_prompts
from instar.data.text import read_text
from instar_services.config import check_resume, dump_config, load_config
from instar_services.config.sources import evaluation_prompts, training_prompts

ROWS = [
    {"prompt": "Café, 3 €; or “more”?", "label": "007"},
    {"prompt": 'He said "no"\nand left', "label": "1e3"},
    {"prompt": " spaces stay ", "label": "NA"},
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def table(rows=ROWS, delimiter=",", **settings):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter, lineterminator="\n", **settings)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def json_lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FORMS = {
    "a.jsonl": json_lines(),
    "blank-lines.jsonl": "\n" + json_lines().replace("}\n", "}\n \n"),
    "capitals.jsonl": json_lines().replace('"prompt"', '"Prompt"').replace('"label"', '"LABEL"'),
    "lines.json": json_lines(),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, ensure_ascii=False),
    "a.csv": table(),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "titled.csv": "My prompts,\nExported,today\n\n" + table().replace("prompt,label", "Prompt,Label ") + ",\n\n",
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]).replace("prompt", "Prompt"),
    "indexed.csv": pd.DataFrame(ROWS).to_csv(),
    "a.tsv": table(delimiter="\t"),
    "unicode-text.txt": table(delimiter="\t"),
}
SAVINGS = {
    "utf-8": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_way_to_save_a_file_gives_the_same_rows(tmp_path, name):
    for saving, save in SAVINGS.items():
        path = tmp_path / (name + ".gz" * (saving == "gzip"))
        path.write_bytes(save(FORMS[name]))
        assert read_prompts(path) == [Prompt(row["prompt"], row["label"], None, row) for row in ROWS], saving


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_that_is_no_json_is_decoded_and_its_line_ends_become_newlines(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("a一\r\nb\rc\u2028d\n\r".encode(encoding))
    assert read_text(tmp_path / "a.txt") == "a一\nb\nc\u2028d\n\n"


cells = st.text(st.sampled_from('ab0 ,;|"\n\\é\u2028'), max_size=8)


@given(st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_cell_arrives_as_written(tmp_path, pairs, delimiter):
    (tmp_path / "a.csv").write_text(table([{"prompt": p, "label": label} for p, label in pairs], delimiter))
    assert [(prompt.content, prompt.label) for prompt in read_prompts(tmp_path / "a.csv")] == pairs


@pytest.mark.parametrize(
    ("name", "text", "contents"),
    [
        (
            "a.csv",
            "prompt\none\nUse: quick, prompt, late\nred, green",
            ["one", "Use: quick, prompt, late", "red, green"],
        ),
        ("a.csv", 'prompt,label\n"x\ny\nid,prompt,answer",1', ["x\ny\nid,prompt,answer"]),
        ("a.csv", "prompt,label\na,1\n\ufeffprompt,label\nb,2", ["a", "b"]),
        (
            "a.csv",
            """prompt\n[{'name': 'x', 'role': 'user', 'content': 'a'}]""",
            [[{"name": "x", "role": "user", "content": "a"}]],
        ),
        ("a.tsv", 'prompt\tlabel\n"Hello" is what?\ten', ['"Hello" is what?']),
        ("a.jsonl", json_lines([CHAT, CHAT]), [CHAT, CHAT]),
    ],
)
def test_text_that_looks_like_structure_is_told_from_it(tmp_path, name, text, contents):
    (tmp_path / name).write_text(text)
    assert [prompt.content for prompt in read_prompts(tmp_path / name)] == contents


def test_nested_values_arrive_unchanged(tmp_path):
    labels = [{"tests": [[1, "2"], None], "exact": 2**70}, [1.0, True], 7, "7", None]
    (tmp_path / "a.jsonl").write_text(json_lines([{"prompt": CHAT, "label": x, "tools": TOOLS} for x in labels]))
    prompts = read_prompts(tmp_path / "a.jsonl")
    assert repr([p.label for p in prompts]) == repr(labels) and (prompts[0].content, prompts[0].tools) == (CHAT, TOOLS)


def test_chats_and_tools_come_through_tables_and_data_sets(tmp_path):
    chats = [CHAT, [{"role": "user", "content": "hi", "name": "a"}]]  # Arrow gives both chats every key
    rows = [{"prompt": chat, "label": "007", "tools": TOOLS} for chat in chats]
    frame, data_set = pd.DataFrame(rows), datasets.Dataset.from_list(rows)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    data_set.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=data_set.select([0]), test=data_set).save_to_disk(tmp_path / "splits")
    places = [tmp_path / "a.parquet", tmp_path / "a.csv", tmp_path / "saved", f"hf:{tmp_path}/splits?split=test"]
    for place in [*places, data_set, iter(rows)]:
        assert [(p.content, p.label, p.tools) for p in read_prompts(place)] == [(c, "007", TOOLS) for c in chats]
    with pytest.raises(InstarError, match="has the splits train, test"):
        read_prompts(tmp_path / "splits")


def test_images_come_as_files_objects_or_a_data_sets_bytes(tmp_path):
    image = PIL.Image.new("RGB", (4, 4), "red")
    image.save(tmp_path / "red.png")
    (tmp_path / "a.csv").write_text("prompt,image\nwhat is it,red.png\n")
    rows = [{"prompt": "what is it", "images": [image]}]
    for place in (tmp_path / "a.csv", rows, datasets.Dataset.from_list(rows)):
        ((message,),) = [prompt.content for prompt in read_prompts(place)]
        assert [part["type"] for part in message["content"]] == ["image", "text"]


def test_an_iterable_may_hold_strings_chats_and_numpy_values():
    prompts = read_prompts(["a", CHAT, {"prompt": "b", "label": np.int64(3)}, Prompt("c")])
    assert [(p.content, p.label) for p in prompts] == [("a", None), (CHAT, None), ("b", 3), ("c", None)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not JSON"),
        ("a.jsonl", b'{"q": "a", "answer": 1}', "line 1: no column 'prompt'; this row has q, answer"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": 5}', "line 2: .*string or a list of chat messages"),
        ("a.jsonl", b'{"Prompt": "a", "PROMPT": "b"}', "line 1: both 'Prompt' and 'PROMPT'"),
        ("a.jsonl", b'{"prompt": "\\ud800"}', "line 1: .*UTF-8"),
        ("a.jsonl", b'{"prompt": "\xc3\xa9"}\n{"prompt": "\xe9"}', "line 2: not valid UTF-8"),
        ("a.jsonl", b"\n", "no prompts"),
        ("a.json", b'[{"prompt": "a"},\n {"prompt": "b"}', "line 2: not JSON"),
        ("a.json", b"[]", "no prompts"),
        ("a.csv", "prompt\nжизнь".encode("cp1251"), "line 2: not valid UTF-8"),
        ("a.csv", b"Sums\nq;answer\n1;2", "line 2: no column 'prompt'; the header has q, answer"),
        ("a.csv", b'prompt,label\n"a\nb",1\nc, d,2', "line 4: 3 cells, but the header has 2"),
        ("a.csv", b'prompt,label\n"a,1\nb,2', "line 2: a cell that starts with a double quote"),
        ("a.csv", b"prompt,label,label\na,1,2", "line 1: the column 'label' comes twice"),
        ("a.csv", b"prompt,label\n,1", "line 2: .*non-empty"),
        ("a.csv", b"q,answer\na,1\nb,prompt\nc,3", "line 1: no column 'prompt'; the header has q, answer"),
        ("a.csv", b"prompt\n\nprompt,label\na,1", "line 1: this line or the next"),
        ("a.tsv", b'prompt\tlabel\n"To be\t1\nnot to be"\t2', "line 2: a quote may or may not"),
        ("a.json", b'{"prompt": "Solve these", "data": [{"prompt": "a"}]}', "in 'data' and elsewhere"),
        ("a.csv.gz", gzip.compress(b"prompt\na", mtime=0)[:-9], "ended before"),
        ("a.xlsx", b"PK\x03\x04", "save its table as CSV"),
        ("a.parquet", b"prompt\na", "as Parquet"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InstarError, match=f"{name}.*{message}"):
        read_prompts(tmp_path / name)


def test_other_column_names_can_be_given(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"q": "a", "a": "007"}')
    assert read_prompts(tmp_path / "a.jsonl", "q", "a") == [Prompt("a", "007", None, {"q": "a", "a": "007"})]
    with pytest.raises(InstarError, match="no column 'answer'; it has q, a"):
        read_prompts(tmp_path / "a.jsonl", "q", "answer")


def first(count, mix):
    return [prompt.content for prompt in itertools.islice(mix, count)]


def test_each_epoch_has_every_prompt_once_in_an_order_that_the_seed_gives():
    letters = list("abcdefgh")
    order = first(99, Mix([letters], epochs=2))
    assert sorted(order[:8]) == sorted(order[8:]) == letters != order[:8] != order[8:]
    assert order == first(16, Mix([letters])) != first(16, Mix([letters], seed=1))
    assert order == first(99, Mix([datasets.Dataset.from_dict({"prompt": letters})], epochs=2))
    assert first(16, Mix([letters], shuffle=False)) == letters * 2


def test_every_stretch_of_a_mix_keeps_to_its_weights():
    order = first(400, Mix([["a"], itertools.repeat("b")], [3, 1]))
    assert all(collections.Counter(order[start : start + 8]) == {"a": 6, "b": 2} for start in range(392))


def test_a_config_mixes_files_and_functions(tmp_path):
    (tmp_path / "sums.csv").write_text("question,answer\na,007\n")
    (tmp_path / "make.py").write_text("def riddles():\n    while True:\n        yield {'prompt': 'b', 'label': 2}\n")
    (tmp_path / "run.toml").write_text(
        "model.name = 'm'\nagent.path = 'agent.py'\n[[data.train]]\npath = 'make.py:riddles'\n"
        "[[data.train]]\npath = 'sums.csv'\nweight = 2\nprompt_key = 'question'\nlabel_key = 'answer'\n"
        "[[data.eval]]\npath = 'sums.csv'\nprompt_key = 'question'\nname = 'held'\n"
    )
    config = load_config(tmp_path / "run.toml")
    drawn = collections.Counter((p.source, p.label) for p in itertools.islice(training_prompts(config), 30))
    assert drawn == {("riddles", 2): 10, ("sums", "007"): 20}
    assert [prompt.source for prompt in evaluation_prompts(config)] == ["held"]
    (tmp_path / "saved.toml").write_text(dump_config(config))
    assert load_config(tmp_path / "saved.toml") == config
    with pytest.raises(InstarError, match="no column 'anwser'"):
        next(iter(training_prompts(load_config(tmp_path / "run.toml", ["data.label_key=anwser"]))))
    with pytest.raises(InstarError, match=r"it ran with data\.epochs=None"):
        check_resume(load_config(tmp_path / "run.toml", ["data.epochs=2"]), config, 1)
    with pytest.raises(InstarError, match="give each a name"):
        load_config(tmp_path / "run.toml", ["data.train=['a/x.csv', 'b/x.csv']"])


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_config_is_read_with_the_same_care(tmp_path, saving):
    text = "[Model]\nName = 'm'\n\n[agent]\npath = 'é.py'\n[data]\ntrain = 'a.csv'\n"
    (tmp_path / "run.toml").write_bytes(SAVINGS[saving](text))
    assert load_config(tmp_path / "run.toml").agent.path == str(tmp_path / "é.py")
    for mistake, message in {
        "epochs = 0": "run.toml, line 8: data.epochs cannot be 0",
        "evel = 'b'": "run.toml, line 8: .*did you mean data.eval",
        'eval = "C:\\data"': "line 8.*single quotes",
        'eval = "held\\new.csv"': "a backslash starts an escape",
    }.items():
        (tmp_path / "run.toml").write_bytes(SAVINGS[saving](text + mistake + "\n"))
        with pytest.raises(InstarError, match=message):
            load_config(tmp_path / "run.toml")
