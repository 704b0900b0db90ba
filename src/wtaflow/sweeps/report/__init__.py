"""The report: `charts` describes each chart as `marks`, which two backends draw, and `page` builds HTML."""
