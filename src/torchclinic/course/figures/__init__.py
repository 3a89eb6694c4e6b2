"""The course's figures: general charts here, and each chapter's own in the module `chNN`."""

from torchclinic.course.figures.charts import bars, curves, gallery
from torchclinic.course.figures.style import Picture

__all__ = ["Picture", "bars", "curves", "gallery"]
