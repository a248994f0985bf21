"""The command that writes the GPU's figures into the docs."""

import dataclasses
import re

from benchmarks import figures, trainer
from flowtt_torchrec.dlrm.console import plain_console
from flowtt_torchrec.dlrm.setup import set_up
from flowtt_torchrec.dlrm.world import World


def test_a_figure_replaces_only_its_own_place():
    page = "a\n<!-- figure: one -->\nold\n<!-- end -->\nb\n<!-- figure: one-hot -->\nkept\n<!-- end -->\n"
    assert figures.with_figure(page, "one", "| \\1 |\n") == page.replace("old", "| \\1 |")


def test_each_figure_has_one_place_in_the_pages():
    places = [name for page in figures.pages() for name in re.findall(r"<!-- figure: (\S+) -->\n", page.read_text())]
    assert sorted(places) == sorted(figures.FIGURES)


def test_the_trainer_reads_the_made_up_data(tmp_path):
    kinds = []
    for place, (_, options) in enumerate(trainer.cases(tmp_path, distinct_rows=4096)):
        own = dataclasses.replace(options, output=tmp_path / str(place))
        setup = set_up(own, World.from_environment(), plain_console(quiet=True))
        kinds.append(len(next(setup.splits.train.batches(range(1))).sparse.keys()))
    assert kinds == [26, trainer.TABLE_COLUMNS, 3]
