"""Distillation runs from before model format 4, whose teacher had fewer of its scheduler's fields."""

from collections.abc import Callable

from wtaflow.migrations.flows import list_version_3_flows, replace_flow
from wtaflow.sampling.generation import SampleGenerator


def restore_teacher_flow(teacher: SampleGenerator, matches_run: Callable[[], bool]) -> None:
    """Give `teacher`, in place, the first current or version 3 flow for which `matches_run()` is true."""
    current = teacher.model
    for flow in dict.fromkeys([current.flow, *list_version_3_flows(current.flow)]):
        teacher.model = replace_flow(current, flow)
        if matches_run():
            return
    teacher.model = current
