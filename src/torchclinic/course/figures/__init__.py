"""The course's figures: general charts here, and each chapter's own in the module `chNN`."""

from torchclinic._core.figures import Picture
from torchclinic.course.figures.charts import bars, curves, gallery, sweep

__all__ = ["Picture", "bars", "curves", "gallery", "sweep"]
