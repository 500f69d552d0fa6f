"""A very long step is cut into few stages, of few kinds."""

from hypothesis import given
from hypothesis import strategies as st
from steps import mlp_arguments, mlp_step
from test_planner import ACTIVATION, Estimates, graph_of, lay_out, replay

from shoehorn.profiler.plan import _planner, _search, _stages
from shoehorn.profiler.plan._identity import Identities
from shoehorn.profiler.plan._repeats import cut_into_repeats, join_frequent_pairs


@given(period=st.integers(1, 90), repeats=st.integers(1, 200), longest=st.integers(1, 600))
def test_every_node_stays_in_place_and_only_what_fits_is_joined(period, repeats, longest):
    looks = [-1, *list(range(period)) * repeats, -2]
    cut = cut_into_repeats(looks, [abs(look - 3) for look in looks])
    joined = join_frequent_pairs(cut, looks, lambda run: len(run) <= longest)
    assert [at for run in joined for at in run] == list(range(len(looks)))
    assert all(len(run) <= longest for run in set(joined) - set(cut))
    assert len({tuple(looks[run.start : run.stop]) for run in joined}) <= 8


def test_a_deep_step_takes_few_launches_and_few_executables(monkeypatch):
    monkeypatch.setattr(_stages, "_LONGEST_CUT_AT_ONCE", 1000)
    monkeypatch.setattr(_search, "_MOST_NODES_SEARCHED", 1000)
    monkeypatch.setattr(_planner, "_MOST_VALUES_WEIGHED", 100)
    graph, room = graph_of(mlp_step, lambda: mlp_arguments(600), (0,)), 400 * ACTIVATION
    layout, identities = lay_out(graph, room, "recompute", Estimates()), Identities()
    replay(layout)
    assert layout.extent <= room
    assert layout.recomputed_ops
    kinds = {identities.of(layout.graph, stage) for stage in layout.schedule}

    monkeypatch.setattr(_stages, "join_frequent_pairs", lambda runs, *_: runs)
    unjoined = lay_out(graph, room, "recompute", Estimates())
    assert len(layout.schedule) < 0.75 * len(unjoined.schedule)
    assert len(kinds) < len(layout.schedule) / 2
