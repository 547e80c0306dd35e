"""HTML reports and plots of results.json. Nothing here imports torch."""

from hf_cflat.analysis.drawing import png
from hf_cflat.analysis.plots import accuracy_plot
from hf_cflat.analysis.report import write_report
from hf_cflat.analysis.run import Run

__all__ = ["Run", "accuracy_plot", "png", "write_report"]
