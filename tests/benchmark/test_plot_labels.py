"""No text in a plot touches another, a marker, or the edge of the figure."""

from itertools import combinations

import matplotlib
import numpy as np
import pytest

from vargen.benchmark.report import plot


def report(gains, swept=()):
    """Four methods at four windows, whose ratios spread over `gains` and whose distances tie."""
    ratios = iter(np.tile(np.geomspace(*gains, 16), 3))
    rows = [
        {
            **{"label": name, "title": name, "method": f"{name}:window={window}"},
            **{"sampling": sampling, "guarantee": "lossless", "acceptance_map": None},
            **{"speedup": (ratio := next(ratios)), "step_reduction": ratio},
            "frechet_distance": 1000 + 50 * (name == "d") + 100 * index,
        }
        for index, sampling in enumerate([{"top_k": value} for value in swept] or [{}])
        for name in "abcd"
        for window in (2, 4, 16, 128)
    ]
    return {"rows": rows, "protocol": {"distance": "FD"}, "baseline": "ar", "notes": []}


@pytest.mark.parametrize("width", [plot.PAGE, plot.PHONE])
@pytest.mark.parametrize(
    ("gains", "swept"),
    [
        ((0.97, 1.04), ()),
        ((0.004, 12), ()),
        ((0.09, 0.24), (10_000, 12_500)),
        ((0.02, 0.2), (1, 2)),
    ],
)
def test_ticks_and_labels_stand_apart(gains, swept, width):
    with matplotlib.rc_context(plot.STYLE):
        figure = plot.figures(report(gains, swept))["plot"].laid_out(width)
        figure.draw_without_rendering()
        boxes = [text.get_window_extent() for text in figure.legends[0].get_texts()]
        for axes in figure.axes:
            low, high = axes.get_xlim()
            ticks = [x for x in axes.get_xticklabels() if low <= x.get_position()[0] <= high]
            assert len({tick.get_text() for tick in ticks}) == len(ticks) >= 2
            texts = [*ticks, *axes.texts, axes.xaxis.label, axes.yaxis.label]
            boxes += [text.get_window_extent() for text in texts]
            marked = [line.get_xydata() for line in axes.lines if line.get_marker() == "s"]
            points = axes.transData.transform(np.concatenate(marked))
            assert not any(text.get_window_extent().count_contains(points) for text in axes.texts)
    assert len(figure.axes[-1].texts) >= 15
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(figure.bbox.count_contains(box.corners()) == 4 for box in boxes)
