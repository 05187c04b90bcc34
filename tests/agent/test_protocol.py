from tests.agent.generate_protocol import PACKAGE, SOURCE, generate


def generated_files(root):
    return {file.name: file.read_text() for file in (root / PACKAGE).glob("*_pb2*")}


def test_the_generated_code_matches_the_proto_files(tmp_path):
    generate(tmp_path)
    assert generated_files(SOURCE) == generated_files(tmp_path), "run `python -m tests.agent.generate_protocol`"
