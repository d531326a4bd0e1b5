"""The self-contained HTML report, and the timeline plot."""
