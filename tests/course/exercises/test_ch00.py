import pytest

ANSWERS = [
    ("00.1", lambda m: sum(len(p.flatten()) * p.requires_grad for p in m.parameters()), None),
    ("00.1", lambda m: len(list(m.parameters())), "numel"),
    ("00.1", lambda m: sum(p.numel() for p in m.parameters()), "requires_grad"),
]


@pytest.mark.parametrize(("number", "answer", "words"), ANSWERS)
def test_answer(judged, number, answer, words):
    judged(number, answer, words)
