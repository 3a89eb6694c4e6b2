import pytest

from torchclinic import course


@pytest.fixture
def judged():
    """Check an answer: it must pass, or else fail with a message that holds `words`."""

    def check(number, answer, words):
        outcome = course.check(number, answer)
        assert outcome.status == ("not yet" if words else "passed"), outcome
        assert not words or words in outcome.message

    return check
