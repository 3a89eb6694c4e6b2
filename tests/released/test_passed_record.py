from pathlib import Path

from torchclinic import course


def test_passes_that_the_release_recorded_still_count():
    Path(".passed").mkdir()
    Path(".passed/07.2").touch()
    assert [row[-1] for row in course.progress(7).rows] == ["not yet", "passed", "not yet"]
