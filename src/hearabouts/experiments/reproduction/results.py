"""A paper's claims, each with its verdict, and the result of `reproduce_paper`."""

from dataclasses import dataclass, field
from typing import Literal

from hearabouts.evaluation.intervals import Estimate
from hearabouts.experiments.comparison.results import Comparison
from hearabouts.experiments.comparison.tables import format_estimate
from hearabouts.text import Table, escape_unprintable, format_notebook_html

type Verdict = Literal["held", "not held", "undecided"]
VERDICTS: tuple[Verdict, ...] = ("held", "not held", "undecided")


@dataclass(frozen=True)
class Claim:
    """One statement of a paper, as a difference in accuracy or in a rate of errors.

    Attributes
    ----------
    text
        The statement.
    paper
        The paper's figure for it in points, or what it says if it gives no number.
    difference
        Our figure in [-1, 1], paired by clip, with its 95 % interval. None if no scored clip bears on the statement.
    verdict
        "held" if the whole interval agrees with the statement, "not held" if none of it does, and else "undecided".
    """

    text: str
    paper: str
    difference: Estimate | None
    verdict: Verdict


def assess_claim(
    text: str, paper: str, difference: Estimate | None, expected_sign: int = 1, margin: float = 0.0
) -> Claim:
    """Test that `expected_sign * difference` is greater than `-margin`."""
    verdict: Verdict = "undecided"
    if difference and difference.low is not None and difference.high is not None:
        low, high = sorted(expected_sign * bound + margin for bound in (difference.low, difference.high))
        verdict = "held" if low > 0 else "not held" if high < 0 else verdict
    return Claim(text, paper, difference, verdict)


@dataclass(frozen=True)
class Reproduction:
    """The result of `reproduce_paper`.

    Attributes
    ----------
    paper
        "takeyama" or "shim".
    claims
        The paper's claims, with our figures and verdicts.
    departures
        Each setting that differed from the paper's, with both values.
    comparison
        The accuracy of every row, as from `compare`.
    """

    paper: str
    claims: list[Claim]
    departures: list[str]
    comparison: Comparison = field(repr=False)

    def __repr__(self) -> str:
        return escape_unprintable(f"<Reproduction of {self.paper} on {self.comparison.data}: {count_verdicts(self)}>")

    def _repr_html_(self) -> str:
        return format_notebook_html([repr(self)[1:-1], describe_schedule(self)], [build_claim_table(self)])


def count_verdicts(reproduction: Reproduction) -> str:
    verdicts = [claim.verdict for claim in reproduction.claims]
    return ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in VERDICTS)


def describe_schedule(reproduction: Reproduction) -> str:
    if not reproduction.departures:
        return "Every row has the paper's full schedule."
    return f"This is not the paper's schedule: {'; '.join(reproduction.departures)}."


def build_claim_table(reproduction: Reproduction) -> Table:
    rows = [
        [
            claim.text,
            claim.paper,
            format_estimate(claim.difference, signed=True) if claim.difference else "no clips",
            claim.verdict,
        ]
        for claim in reproduction.claims
    ]
    return Table("Claims, in points", ["claim", "paper", "ours", "verdict"], rows)
