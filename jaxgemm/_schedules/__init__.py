"""Which output tile comes next, and which part of K it sums over."""

from jaxgemm._core.config import Config
from jaxgemm._core.problem import Problem
from jaxgemm._schedules.dense import Dense
from jaxgemm._schedules.grouped import Grouped
from jaxgemm._schedules.ragged import RaggedK, RaggedM
from jaxgemm._schedules.tile import Schedule


def schedule_for(problem: Problem, config: Config) -> Schedule:
    match problem.structure:
        case "dense":
            return Dense(problem, config)
        case "ragged_m":
            return RaggedM(problem, config)
        case "ragged_k":
            return RaggedK(problem, config)
        case "grouped":
            return Grouped(problem, config)
