"""What the experiments of one paper define."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from matplotlib.figure import Figure

from hearabouts.data.dataset import Dataset
from hearabouts.experiments.comparison.results import Comparison
from hearabouts.experiments.reproduction.results import Claim
from hearabouts.text import Table

type Row = tuple[str, dict[str, object]]
"""A built-in recipe's name, and the settings that distinguish the row."""


@dataclass(frozen=True)
class Exhibit:
    """A figure or a table of the paper, with our results."""

    title: str
    caption: str
    table: Table | None = None
    figure: Figure | None = None


class Experiment(ABC):
    title: ClassVar[str]
    citation: ClassVar[str]
    paper_data: ClassVar[str]
    reference: ClassVar[str]
    """The title of the paper's baseline among `list_rows`."""
    table_names: ClassVar[tuple[str, ...]]
    figure_names: ClassVar[tuple[str, ...]]
    """The exhibits that have a table and a figure. The names become those of files."""

    def select_clips(self, dataset: Dataset) -> Dataset:
        """Return `dataset` without any training clips that the experiments must not use."""
        return dataset

    @abstractmethod
    def list_rows(self) -> dict[str, Row]:
        """Return the rows of the comparison by their titles."""

    def validate_scored_clips(self, dataset: Dataset, folds: Sequence[str | None]) -> None:  # noqa: B027 - optional
        """Raise `DataError` if the test clips of `folds` cannot decide any claim."""

    @abstractmethod
    def list_curve_rows(self) -> list[str]:
        """Return the titles of the rows whose learning curves the page shows."""

    @abstractmethod
    def assess_claims(self, comparison: Comparison) -> list[Claim]: ...

    @abstractmethod
    def build_exhibits(self, comparison: Comparison) -> dict[str, Exhibit]:
        """Return the exhibits by name, in the order of the page."""
