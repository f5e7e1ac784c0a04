"""Coverage-guided fuzzing of the decoder: pip install atheris; python tests/support/fuzz_codec.py -max_total_time=60"""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["instar_protocol"]):
    from instar_protocol.codec import decode, encode
    from instar_protocol.errors import MalformedMessage
    from samples import MESSAGES


def try_one(data):
    """Any exception but MalformedMessage is a finding."""
    with contextlib.suppress(MalformedMessage):
        decode(data)


with tempfile.TemporaryDirectory() as corpus:
    for number, message in enumerate(MESSAGES):
        Path(corpus, str(number)).write_bytes(encode(message))
    atheris.Setup([*sys.argv, corpus], try_one)
    atheris.Fuzz()
