"""The course's data: images from one of four sources, and the Titanic table."""

from torchclinic.course.data.packaged import titanic
from torchclinic.course.data.sources import images
from torchclinic.course.data.splits import Images, Split

__all__ = ["Images", "Split", "images", "titanic"]
