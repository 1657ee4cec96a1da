"""A one-page report on a new policy's gain, on where it differs from the logged actions, and on where the data is sparse."""

import base64
import io
import warnings
from typing import Any

import jinja2
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sb3_coherent_lktd.tables.improvement import Improvement
from sb3_coherent_lktd.tables.schema import Column

#: The number of bins for a numeric column, and the maximum numbers of groups, action columns and options that are shown
RANGES, MAX_GROUPS, MAX_ACTIONS, MAX_OPTIONS = 8, 12, 3, 10
#: A group is reported as having too little data if it has under ``THIN_ROWS`` rows, or a share under ``THIN_SHARE`` of them is
#: supported by the data.
THIN_ROWS, THIN_SHARE = 10, 0.9
_EMPTY = " (empty)"
#: The colours of the logged actions and of the new policy
_OLD, _NEW = "#8a8f98", "#1769aa"


def figure(number: float, sign: str = "") -> str:
    """Format a number with three significant digits, and no exponent."""
    decimals = 2 - int(np.floor(np.log10(abs(number)))) if number else 0
    return f"{round(number, decimals):{sign},.{max(decimals, 0)}f}".replace("-", "−")


def groups_of(rows: pd.DataFrame, column: Column) -> pd.Categorical:
    """Return each row's group: its category, its number, or its number's bin. Rare categories share a group, as do blanks."""
    values = pd.Series(column.read(rows))
    if column.values is not None:
        common = values.value_counts().index[:MAX_GROUPS].sort_values()
        codes, names = common.get_indexer(values), [str(column.values[int(place)]) or _EMPTY for place in common]
        return pd.Categorical.from_codes(codes % (len(names) + 1), [*names, " (others)"]).remove_unused_categories()
    codes = pd.factorize(values if values.nunique() <= MAX_GROUPS else _ranges(values), sort=True)[0]
    ends = values[codes >= 0].groupby(codes[codes >= 0]).agg(["min", "max"]).to_numpy()
    names = [*_spans(ends), _EMPTY]
    return pd.Categorical.from_codes(codes % len(names), names).remove_unused_categories()


def _ranges(values: pd.Series) -> pd.Series:
    """Return each value's bin, for bins of about equal counts. A value that fills a bin, as 0 often does, gets its own."""
    shares = values.value_counts(normalize=True)
    frequent = shares.index[shares > 1 / RANGES].to_numpy()
    others = values[~values.isin(frequent)].dropna()
    cuts = np.quantile(others, np.linspace(0, 1, RANGES - len(frequent) + 1)[1:-1]) if len(others) else []
    edges = np.sort([*cuts, *frequent, *np.nextafter(frequent, -np.inf)])
    return pd.Series(np.searchsorted(edges, values)).where(values.notna())


def _spans(ends: np.ndarray) -> list[str]:
    """Label (groups, 2) ends with the fewest digits that tell them apart. Whole numbers, such as years, stay whole."""
    if (ends == ends.round()).all():
        texts = [[f"{end:.0f}" for end in pair] for pair in ends]
    else:
        digits = next(
            count for count in range(3, 18) if len({f"{end:.{count}g}" for end in ends.flat}) == len(np.unique(ends))
        )
        texts = [[np.format_float_positional(float(f"{end:.{digits}g}"), trim="-") for end in pair] for pair in ends]
    return [" to ".join(dict.fromkeys(pair)) for pair in texts]


def _explained(values: pd.DataFrame, groups: pd.Categorical) -> float:
    """Return the between-group variance of the columns, minus the part that is expected by chance."""
    means = values.groupby(groups, observed=True).transform("mean")
    return float(means.var().sum() - values.var().sum() * (len(groups.categories) - 1) / len(values))


class Report:
    """The contents of the report. Rows are grouped by the observation that best explains how the new policy differs."""

    def __init__(self, result: Improvement) -> None:
        assert result.model.schema is not None
        self.result, self.schema, rows = result, result.model.schema, result.rows
        self.figures = result.figures()
        self.advice = result.advice.reset_index(drop=True)
        self.supported, self.as_logged = (self.advice.iloc[:, place] for place in (-2, -1))
        #: For each action column, the logged and the new actions: one-hot if they are discrete, or else one column of numbers
        self.actions = {column: [self._spread(table, column) for table in (rows, self.advice)] for column in self._hashable()}
        changes = pd.concat(
            [(new - old) / (old.std().max() or 1) for old, new in self.actions.values()], axis=1, ignore_index=True
        )
        grouped = {column.name: groups_of(rows, column) for column in self.schema.observations if not column.lag}
        self.by = max(grouped, key=lambda name: _explained(changes, grouped[name]))
        self.groups, self.thin = grouped[self.by], [*self._thin(grouped)]

    def _hashable(self) -> list[Column]:
        return [Column(name, values and tuple(values)) for name, values, *_ in self.schema.actions[:MAX_ACTIONS]]

    @staticmethod
    def _spread(table: pd.DataFrame, column: Column) -> pd.DataFrame:
        found = column.read(table)
        return pd.DataFrame(found if column.values is None else column.encode(found))

    def _thin(self, grouped: dict[str, pd.Categorical]) -> Any:
        for name, groups in grouped.items():
            for group, part in self.supported.groupby(groups, observed=True):
                if len(part) < THIN_ROWS or part.mean() < THIN_SHARE:
                    yield {"column": name, "group": group, "rows": len(part), "supported": part.mean()}

    def differences(self) -> list[dict[str, Any]]:
        """Return for each group its share of the rows, the share that changes, and each action before and after."""
        found = []
        for group, part in self.as_logged.groupby(self.groups, observed=True):
            pairs = [[_typical(table.loc[part.index], column) for table in pair] for column, pair in self.actions.items()]
            found.append({"group": group, "share": len(part) / len(self.advice), "changed": 1 - part.mean(), "actions": pairs})
        return found

    def gain_picture(self) -> Figure:
        picture, (mean, _, lower, upper) = Figure((7.5, 1.5), layout="constrained"), self.result.analysis.gain
        ax = picture.subplots()
        ax.errorbar(mean, 0, xerr=[[mean - lower], [upper - mean]], fmt="o", color=_NEW, capsize=6, linewidth=2)
        ax.axvline(0, color=_OLD, linestyle="--", label="As in the log")
        ax.set(yticks=[], xlabel=f"Gain for each {self.figures['per']}, with its 95% interval")
        ax.legend(frameon=False, loc="upper center", ncols=2)
        ax.margins(x=0.15)
        return picture

    def difference_picture(self) -> Figure:
        picture = Figure((7.5, 2.7 * len(self.actions)), layout="constrained")
        names = [str(name) for name in self.groups.categories]
        for axes, (column, pair) in zip(
            picture.subplots(len(self.actions), 2, sharey="row", squeeze=False), self.actions.items(), strict=True
        ):
            shown = (pair[0].mean() + pair[1].mean()).nlargest(MAX_OPTIONS).index.sort_values()
            for ax, table, title, colour in zip(axes, pair, ("In the log", "New policy"), (_OLD, _NEW), strict=True):
                means = table[shown].groupby(self.groups, observed=False).mean().to_numpy()
                for place, option in enumerate(shown):
                    ax.bar(
                        range(len(names)),
                        means[:, place],
                        bottom=means[:, :place].sum(1),
                        color=None if column.values else colour,
                    )
                    ax.containers[-1].set_label(f" {column.values[option]}" if column.values else "")
                ax.set(title=title, xlabel=self.by)
                ax.set_xticks(range(len(names)), names, rotation=40, ha="right", fontsize=8)
            axes[0].set_ylabel("Share of decisions" if column.values else f"Mean {column.name}")
            if column.values:
                axes[1].legend(title=column.name, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return picture

    def coverage_picture(self) -> Figure:
        picture, names = Figure((7.5, 2.2), layout="constrained"), [str(name) for name in self.groups.categories]
        (counts, widths), lower, upper = picture.subplots(1, 2), self.advice.iloc[:, -4], self.advice.iloc[:, -3]
        counts.bar(range(len(names)), self.groups.value_counts(), color=_OLD)
        widths.bar(range(len(names)), (upper - lower).groupby(self.groups, observed=False).mean(), color=_NEW)
        for ax, title in (counts, "Decisions"), (widths, "The width of the value's interval"):
            ax.set(title=title, xlabel=self.by)
            ax.set_xticks(range(len(names)), names, rotation=40, ha="right", fontsize=8)
        return picture

    def html(self, title: str, outcome: str) -> str:
        """Return the report as an HTML page.

        :param outcome: A description of the reward, in terms of the table's columns.
        """
        # Labels stay text in the SVG, so that the browser's fonts can draw any script. A "$" in a label must not start a
        # formula.
        style: Any = {"text.parse_math": False, "text.usetex": False, "axes.titlesize": 10, "svg.fonttype": "none"}
        with matplotlib.rc_context(style), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
            pictures = [_svg(draw()) for draw in (self.gain_picture, self.difference_picture, self.coverage_picture)]
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
        )
        environment.filters["figure"] = figure
        return environment.get_template("report.html").render(
            report=self, title=title, outcome=outcome, pictures=pictures, **self.figures
        )


def _typical(table: pd.DataFrame, column: Column) -> str:
    means = table.mean()
    return f"{column.values[means.argmax()]} ({means.max():.0%})" if column.values else figure(means[0])


def _svg(picture: Figure) -> str:
    picture.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return base64.b64encode(content.getvalue()).decode()
