"""What a holder tells of its training rows. None of it is any single row's value."""

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveFloat

from fedq_protos.wire import Message


class Moments(Message):
    """Of the values that a column has."""

    count: NonNegativeInt
    mean: FiniteFloat
    # What the true mean has beyond `mean`, which counts for large values with a small spread.
    remainder: FiniteFloat
    # The sum of the squared distances from the mean.
    squares: FiniteFloat

    @property
    def std(self) -> float:
        return float((self.squares / self.count) ** 0.5)


class Histogram(Message):
    """Bin k starts at k times `width`, a power of two, so holders' bins nest in each other."""

    width: PositiveFloat
    bins: list[int]
    counts: list[NonNegativeInt]
    of_whole_numbers: bool = False


class ColumnStatistics(Message):
    """Whatever stands for fewer rows than the holder's minimum is left out."""

    # Among all rows that were read.
    missing: NonNegativeInt | None = None
    moments: Moments | None = None
    histogram: Histogram | None = None
    # The rows of each level or class.
    counts: dict[str, NonNegativeInt] | None = None


class Statistics(Message):
    rows: NonNegativeInt
    # With those that were dropped or held out.
    rows_read: NonNegativeInt
    columns: dict[str, ColumnStatistics] = Field(default_factory=dict)
    labels: dict[str, ColumnStatistics] = Field(default_factory=dict)
    # It has too few rows to tell anything but their number.
    is_withheld: bool = False

    def missing_share(self, column: ColumnStatistics) -> float | None:
        if column.missing is None or not self.rows_read:
            return None
        return column.missing / self.rows_read
