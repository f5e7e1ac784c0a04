"""Valid messages with every kind of field, for tests that damage them."""

import numpy as np

from instar_protocol import messages as m

_IDS = np.array([1, 2, 3], np.int32)
_ONES = np.ones(3, np.float32)
_ROUTES = np.zeros((2, 1, 2), np.uint8)
_SEGMENT = m.Segment(_IDS, np.array([False, True, True]), _ONES, _IDS, _ONES, _ROUTES, [m.Image(b"png", 0, 1)])
_EPISODE = m.Episode("e", 1.0, 1.0, "done", [_SEGMENT], [m.Turn(0, 1, 3, "length", 7)], {"a": [1]})
_SAMPLING = m.Sampling(2, top_p=0.5, logit_bias={1: 2.0}, grammar='start: "a grammar that is worth a reference"')
_SHAPED = m.Segment(
    _IDS, _SEGMENT.loss_mask, _ONES, _IDS, _ONES, shaped=[m.ShapedReply(1, 2, _SAMPLING, [b"\2\0\0\0"])]
)
_REWRITTEN = m.Episode("e", 1.0, 1.0, "done", [_SHAPED, _SHAPED], [])
_PROMPT = m.Prompt([{"role": "user", "content": "hi"}], "007", row={"x": 1.5})
_OFFER = m.VersionReady(1, [m.TensorSpec("w", "float32", [2, 2])], "127.0.0.1", 1, None, 1.0)
SHAPED_GROUP = m.Group("t", "train", _PROMPT, [_REWRITTEN])
MESSAGES = [
    m.Generate("r", _IDS, m.Sampling(4, 0.7, ["x"], [2]), reply_to="pool"),
    m.Tokens("r", 0, [1], [-1.0], [0], "length", experts=_ROUTES),
    m.Task("t", "train", _PROMPT, 2, m.Sampling(4), 9, 0, 0),
    m.Group("t", "train", _PROMPT, [_EPISODE], [m.FailedEpisode("f", "timeout", "late")]),
    SHAPED_GROUP,
    m.LoadWeights(m.PushPlan("p", _OFFER, "g", "gloo", 2, {"engine": 1})),
    m.Heartbeat("engine", "e", "host", 1, 1.0, "url", "up", m.EngineState(0, [None])),
    m.Reference("bucket", "name"),
]
