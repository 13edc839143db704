import math

import pytest

from featurestore.errors import InputError
from featurestore.generative.question import TWO_STEPS, Question
from featurestore.generative.wordings import VERDICTS, named_in, wordings_for

REPLIES = {
    "supported": ["Supported.", ' "supported"', "The claim is **SUPPORTED** by it", "Supported. It is not refuted."],
    "refuted": ["Refuted, since it is supported by nothing", "It is not supported, so refuted", "Answer:\nrefuted"],
    "not enough info": ["Not enough info", "There is not enough information to say.", "not_enough_info"],
    None: [
        *("", "Not supported", "It isn't supported.", "unsupported", "not fully supported", "It cannot be refuted"),
        *("neither supported nor refuted", '"supported", "refuted" or "not enough info"', "supported or refuted?"),
    ],
}


@pytest.mark.parametrize(("reply", "meant"), [(reply, meant) for meant, some in REPLIES.items() for reply in some])
def test_a_reply_names_a_label_only_by_affirming_it(reply, meant):
    assert named_in(reply, VERDICTS) == (meant and VERDICTS.index(meant))


def test_labels_get_sensible_wordings():
    healthver = ["Neutral", "Refutes", "Supports"]
    assert wordings_for(healthver, {}, None) == dict(zip(healthver[::-1], VERDICTS, strict=True))
    assert list(wordings_for(healthver, {}, "Say supports, refutes or neutral.").values()) == [
        *map(str.lower, healthver)
    ]
    assert wordings_for(["neutral", "very_bad"], {}, None) == {"neutral": "neutral", "very_bad": "very bad"}
    assert wordings_for(["0", "NEI"], {"0": "no"}, None) == {"0": "no", "NEI": "not enough info"}
    for given in ({"nei": "x"}, {"0": "Not enough info"}, {"0": " "}):
        with pytest.raises(InputError):
            wordings_for(["0", "NEI"], given, None)


def test_two_steps_decide_in_turn():
    question = Question(list(TWO_STEPS), list("NRS"), dict(zip("SRN", VERDICTS, strict=True)), [], [])
    replies = [("Yes.", "yes"), ("yes", "No, it does not."), ("No", "what?"), ("yes", "maybe"), ("perhaps", "yes")]
    assert [question.by_reply(pair) for pair in replies] == ["S", "R", "N", "", ""]
    label, shares = question.by_likelihood([[math.log(0.3), math.log(0.2)], [math.log(0.1), math.log(0.3)]])
    assert (label, shares) == ("R", pytest.approx({"S": 0.15, "R": 0.45, "N": 0.4}))
