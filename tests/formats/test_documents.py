import codecs
import gzip
import io
import json

import pytest
import yaml

from berth.formats.documents import as_typed_text, read_documents
from berth.formats.encoding import PIECE_LENGTH, decode, decode_pieces
from berth.formats.limits import MAX_DEPTH
from berth.model.errors import BadInput

POD = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "café"}}
NODE = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}}
POD_YAML, NODE_YAML = (yaml.safe_dump(value, allow_unicode=True) for value in (POD, NODE))
POD_JSON, NODE_JSON = (json.dumps(value, indent=2) for value in (POD, NODE))


def read(text):
    return list(read_documents(text))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_encoding_and_line_end_gives_the_same_text(encoding, line_end):
    assert decode(POD_YAML.replace("\n", line_end).encode(encoding)) == POD_YAML


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("", "utf-8"),
        ("A=✓\n", "utf-8"),
        ("charset: cp1252\nname: café\n", "utf-8"),
        ("# £5\n", "utf-8-sig"),
        ("\x1b[4mGPU0\tGPU1\x1b[0m\n", "utf-8"),
        ("K=é\n", "cp1252"),
        ("PASSWORD=§±£$%^&*()!\n", "cp1252"),
    ],
)
def test_text_that_looks_nothing_like_prose_is_read_exactly(text, encoding):
    assert decode(text.encode(encoding)) == text


def test_utf16_may_be_big_endian():
    assert decode(codecs.BOM_UTF16_BE + POD_YAML.encode("utf-16-be")) == POD_YAML


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_other_encodings_are_refused_with_the_remedy(encoding):
    with pytest.raises(BadInput, match="save it as UTF-8"):
        decode(POD_YAML.encode(encoding))


@pytest.mark.parametrize(
    "data", [gzip.compress(b"kind: Pod", mtime=0), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", codecs.BOM_UTF16_LE + b"k\0i"]
)
def test_binary_data_is_refused(data):
    with pytest.raises(BadInput, match="binary"):
        decode(data)


BUNDLES = {
    "yaml documents": f"{POD_YAML}---\n{NODE_YAML}",
    "empty documents": f"---\n---\n# nothing\n---\n{POD_YAML}...\n---\nnull\n---\n{NODE_YAML}---\n",
    "joined yaml files": f"\ufeff{POD_YAML}\ufeff---\n{NODE_YAML}",
    "joined json files": f"\ufeff{POD_JSON}\ufeff{NODE_JSON}",
    "markdown fences": f"```yaml\n{POD_YAML}```\n\n```json\n{NODE_JSON}\n```\n",
    "non-breaking spaces": f"{POD_YAML}---\n{NODE_YAML}".replace(" ", "\xa0"),
    "commented json": f"// both\n[\n  // first\n{POD_JSON},\n  // second\n{NODE_JSON}]",
    "comments on every line": f"[{POD_JSON}, {NODE_JSON}]".replace("\n", "\n  // why\n"),
    "json lines": f"{json.dumps(POD)}\n{json.dumps(NODE)}\n",
    "json array": json.dumps([POD, NODE]),
    "separated json": f"# both\n---\n{POD_JSON}\n---\n{NODE_JSON}\n",
    "json then yaml": f"{POD_JSON}\n---\n{NODE_YAML}",
    "yaml then json": f"{POD_YAML}---\n{NODE_JSON}",
    "trailing comma": f"[{POD_JSON}, {NODE_JSON},]",
    "flow style": yaml.safe_dump({"kind": "List", "items": [POD, NODE]}, default_flow_style=True),
    "nested lists": json.dumps({"kind": "List", "items": [{"kind": "List", "items": [POD]}, NODE]}),
    "typed list": POD_YAML + "---\napiVersion: v1\nkind: NodeList\nitems:\n- metadata: {name: n1}\n",
}


@pytest.mark.parametrize("text", BUNDLES.values(), ids=BUNDLES)
def test_objects_are_found_however_they_are_bundled(text):
    assert read(text) == [POD, NODE]


@pytest.mark.parametrize("text", ["", "# a comment\n", "[]", "kind: List", '{"kind":"PodList","items":null}'])
def test_a_text_may_hold_no_objects(text):
    assert read(text) == []


def test_a_kind_that_merely_ends_in_list_is_an_object():
    assert read("kind: AllowList") == [{"kind": "AllowList"}]


@pytest.mark.parametrize("typed", ["007", "1.10", "6214e9", "no", "true", "2024-01-31", "0x1F", "1:30"])
def test_yaml_scalars_stay_as_typed(typed):
    assert read(f"kind: Pod\n{typed}: {typed}") == [{"kind": "Pod", typed: typed}]


def test_only_a_plain_null_is_none():
    [document] = read("kind: Pod\nx: [null, ~, 'null', '', !!str null]\nempty:")
    assert document == {"kind": "Pod", "x": [None, None, "null", "", "null"], "empty": None}


def test_merges_yield_to_own_keys_and_to_earlier_merges():
    [document] = read("kind: Pod\na: &a {x: a, y: a}\nb: &b {y: b, z: b}\nc: {x: c, <<: [*a, *b]}")
    assert document["c"] == {"x": "c", "y": "a", "z": "b"}


def test_a_dump_of_many_nodes_that_share_their_parts_is_ordinary():
    status = {"images": [{"names": [f"image-{n}"], "sizeBytes": "1"} for n in range(100)]}
    nodes = [{"kind": "Node", "metadata": {"name": f"n{n}"}, "status": status} for n in range(5000)]
    documents = read(yaml.dump({"kind": "List", "items": nodes}, Dumper=yaml.CSafeDumper))
    assert len(documents) == 5000
    assert documents[-1] == nodes[-1]


@pytest.mark.parametrize("opening", ["{kind: Pod, x: ", '{"kind": "Pod", "x": '], ids=["yaml", "json"])
def test_nesting_is_limited(opening):
    def nested(depth):
        return opening + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert read(nested(MAX_DEPTH))[0]["kind"] == "Pod"
    for depth in (MAX_DEPTH + 1, 100_000):
        with pytest.raises(BadInput, match="nested more than 100 deep"):
            read(nested(depth))


def alias_chain(length, width):
    links = (f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * width)}]\n" for n in range(length))
    return "kind: Pod\na0: &a0 x\n" + "".join(links)


FAULTS = {
    "aliases expand to more than 5,000,000 values": alias_chain(length=9, width=10),
    "aliases expand to more": f"kind: Pod\na: &a {'x' * 100_000}\nb: [{'*a, ' * 5_000}]",
    "nested more than 100 deep": alias_chain(length=200, width=1),
    r"line 2, column 8: the alias '\*x' .* inside its own": "kind: Pod\nx: &x [*x]",
    "line 5, column 1: the key 'apiVersion' appears twice.*---": POD_YAML + NODE_YAML,
    "line 3, column 1: .*a tab here": "kind: Pöd\nmetadata:\n\tname: a",
    "line 2, column 1: not valid YAML.*starts on line 1": "kind: 'Pod\n",
    "line 2, column 5: .*control character": "kind: Pod\nx: é\x1b",
    "line 2, column 8: .*template": "kind: Pod\nname: {{ .Values.name }}",
    "<< merges only mappings": "kind: Pod\n<<: text",
    "line 2, column 6: not valid JSON": '{"kind": "Pod",\n "x" 1}',
    "line 5, column .*the JSON stops": POD_JSON[:-6],
    r"document 2 \(line 6\) has no kind": f"{POD_YAML}---\nmetadata: {{}}",
    "document 1, item 2 has no kind": json.dumps({"kind": "List", "items": [POD, {"kind": 3}]}),
    "has items but no kind": "apiVersion: v1\nitems: []",
    "items must be a list": "kind: List\nitems: {kind: Pod}",
    "is just 'No resources found', not a Kubernetes object": "No resources found",
}


@pytest.mark.parametrize(("message", "text"), FAULTS.items(), ids=FAULTS)
def test_faults_are_named_with_their_place(message, text):
    with pytest.raises(BadInput, match=message):
        read(text)


def lines_of(text):
    """The first few go together, as they show whether it is JSON."""
    lines = text.splitlines(keepends=True)
    return ["".join(lines[:5]), *lines[5:]]


@pytest.mark.parametrize("text", BUNDLES.values(), ids=BUNDLES)
def test_a_text_in_pieces_has_the_same_objects(text):
    assert read(lines_of(text)) == [POD, NODE]


def test_a_long_line_of_json_may_be_cut_anywhere():
    pod = POD | {"x": [-1.5e-7, 12345678901234567890, True, None, '\\"é😀', {}], "y": 123456}
    text = json.dumps({"n": 1234, "items": [pod, NODE], "kind": "List"})
    for cut in range(2, len(text)):
        assert read([text[:cut], text[cut:]]) == [pod, NODE]


def json_list(items):
    return json.dumps({"items": items, "kind": "List"}, indent=1)


def yaml_list(items):
    return yaml.dump({"items": json.loads(json.dumps(items)), "kind": "List"}, Dumper=yaml.CSafeDumper)


LARGE = [NODE | {"x": "x" * 40_000}] * 100


@pytest.mark.parametrize("write", [json_list, yaml_list, lambda items: "\n---\n".join(map(json.dumps, items))])
def test_each_object_is_trimmed_before_much_more_is_read(write):
    lines, left = iter(lines_of(write(LARGE))), []

    def trim(document):
        left.append(lines.__length_hint__())
        return {"kind": document["kind"]}

    assert list(read_documents(lines, trim)) == [{"kind": "Node"}] * len(LARGE)
    assert len(set(left)) > len(LARGE) / 10


@pytest.mark.parametrize(
    ("write", "fault", "message"),
    [
        (json_list, " ]", "column 2: not valid JSON"),
        (json_list, "---\n\tkind: Pod", "column 1: .*a tab here"),
        (yaml_list, "\tx: y", "column 1: .*a tab"),
        (yaml_list, "x: é\x1b", "column 5: .*control character"),
    ],
)
def test_a_fault_far_into_a_text_is_named_with_its_line(write, fault, message):
    text = f"{write(LARGE)}\n{fault}"
    with pytest.raises(BadInput, match=f"line {len(text.splitlines())}, {message}"):
        read(lines_of(text))


def test_yaml_may_follow_a_large_dump_in_json():
    assert read(lines_of(f"{json_list(LARGE)}\n---\n{POD_YAML}")) == [*LARGE, POD]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("before", [0, PIECE_LENGTH - 1, 2 * PIECE_LENGTH + 1])
def test_a_large_file_is_decoded_whatever_its_first_piece_shows(encoding, before):
    text = "x" * before + "é\n" + "café\n" * (PIECE_LENGTH // 4)
    assert "".join(decode_pieces(io.BytesIO(text.replace("\n", "\r\n").encode(encoding)))) == text


def test_as_typed_text_spells_out_scalars_and_drops_nulls():
    value = {"a": [8, 8.0, 0.5, True, None], "b": None, "c": {"labels": {"worker": None, "spot": False}}}
    before = json.dumps(value)
    assert as_typed_text(value) == {
        "a": ["8", "8", "0.5", "true"],
        "c": {"labels": {"worker": "", "spot": "false"}},
    }
    assert json.dumps(value) == before


def test_a_line_of_a_yaml_string_that_looks_like_a_comment_is_kept():
    text = '{"kind": "Pod", "script": "one\n  # two\n  three"}'
    assert list(read_documents(text)) == [{"kind": "Pod", "script": "one # two three"}]
