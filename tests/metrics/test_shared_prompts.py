"""Coverage of the errors, by simulation, when a sample and its reference share their prompts."""

import json

import numpy as np
import pytest
from evaluation_kit import isolated, run, thumbnail_extractor  # noqa: F401
from PIL import Image, PngImagePlugin

from vargen.benchmark.report.summary import _over_sets
from vargen.metrics import (
    Cloud,
    Estimate,
    Scorer,
    Statistics,
    choice,
    kernel_distance,
    open_images,
    precision_recall,
    shared_prompts_warning,
    write_adm_npz,
)
from vargen.metrics.frechet import paired_frechet_distance
from vargen.metrics.pairwise import count_twins


def generator(count, width, prompts, noise):
    random, groups = np.random.default_rng(0), np.arange(count) % prompts
    scale = 3 / np.sqrt(np.arange(1, width + 1))
    centres = random.normal(size=(prompts, width))[groups]

    def draw(shift=0.0):
        return (scale * (centres + noise * random.normal(size=centres.shape) + shift)).astype("f")

    return draw, groups


@pytest.mark.parametrize(
    ("count", "width", "prompts", "noise", "shift"),
    [(24, 40, 24, 0.3, 0), (24, 40, 8, 1, 0), (60, 6, 10, 1, 0), (60, 6, 10, 1, 0.5)],
)
def test_two_errors_cover_the_truth(count, width, prompts, noise, shift):
    draw, groups = generator(count, width, prompts, noise)
    found = []
    for _ in range(100):
        sample, plain, reference = draw(shift), draw(), draw()
        distance = paired_frechet_distance(sample, reference)
        change = distance.minus(paired_frechet_distance(plain, reference))
        kernel = kernel_distance(Cloud(sample), Cloud(reference), paired=True)
        found.append([(e.value, e.given(groups).error) for e in (distance, change, kernel)])
    values, errors = np.array(found).T
    truth = values.mean(1, keepdims=True)
    if not shift:
        truth[1:] = 0
    # Between unequal sets the cubic kernel is skewed, and few images cover it less than 95%.
    least = [0.92, 0.92, 0.85 if shift else 0.92]
    assert (np.mean(abs(values - truth) < 2 * errors, axis=1) >= least).all()
    ratios = np.sqrt(np.square(errors).mean(1)) / values.std(1)
    assert ((ratios > 0.85) & (ratios < 2)).all()


@pytest.mark.parametrize("key", ["kid", "kid_change"])
@pytest.mark.parametrize("each", [2, 3])
def test_a_report_counts_the_noise_of_a_prompts_own_pairs(key, each):
    """Each prompt varies in its own way, as on DINOv2, so those pairs hold most of the noise."""
    random, groups, rows = np.random.default_rng(0), np.arange(16 * each) % 16, []
    centres, directions = 2 * random.normal(size=(2, 16, 100))[:, groups]

    def draw():
        return centres + 0.3 * directions * random.normal(size=(len(groups), 1))

    for _ in range(200):
        reference = Cloud(draw())
        ours, plain = (kernel_distance(Cloud(draw()), reference, paired=True) for _ in range(2))
        rows.append(_over_sets(key, [ours if key == "kid" else ours.minus(plain)], groups))
    values, errors = np.array([(row[key], row[f"{key}_error"]) for row in rows]).T
    assert np.mean(abs(values) < 2 * errors) > 0.9
    assert 0.85 < np.sqrt(np.square(errors).mean()) / values.std() < 2


def test_matching_pairs_would_make_equal_distributions_look_unequal():
    draw, _ = generator(32, 40, 32, 0.1)
    sample, reference = Cloud(draw()), Cloud(draw())
    paired = kernel_distance(sample, reference, paired=True)
    assert abs(paired.value) < 2 * paired.error
    assert kernel_distance(sample, reference).value < -20 * paired.error


def test_recall_and_its_error_stay_between_0_and_1():
    for noise in (0.3, 0.6, 1):
        draw, _ = generator(32, 40, 32, noise)
        for score in precision_recall(Cloud(draw()), Cloud(draw())):
            assert -1e-9 <= score.value - score.error <= score.value + score.error <= 1 + 1e-9


def test_the_error_of_a_ratio_over_fixed_prompts_is_its_spread():
    random, groups = np.random.default_rng(0), np.arange(20) % 5
    ratios = []
    for _ in range(400):
        shared = 10 + 3 * groups + random.normal(size=20)
        slow, fast = (Estimate.mean_of(k * shared + random.normal(size=20)) for k in (2, 1))
        ratios.append(slow.over(fast).given(groups))
    errors = np.sqrt(np.mean([ratio.error**2 for ratio in ratios]))
    assert errors == pytest.approx(np.std([ratio.value for ratio in ratios]), rel=0.1)


@pytest.mark.filterwarnings("ignore:.*same prompts")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [((24, 24), (24, 24)), ((24, 24), (96, 24)), ((24, 8), (72, 8)), ((16, 16), (48, 48))],
)
def test_a_given_reference_of_the_same_prompts_leaves_the_kernel_distance_at_zero(ours, theirs):
    """Each set is (images, prompts). The prompts are drawn afresh each time."""
    random, scorer, found = np.random.default_rng(0), Scorer(thumbnail_extractor()), []
    for _ in range(200):
        centres, sets = random.normal(size=(48, 12)), []
        for count, prompts in (ours, theirs):
            groups = random.permutation(count) % prompts
            features = centres[groups] + 0.3 * random.normal(size=(count, 12))
            sets.append(Statistics("", count, features, prompts=list(map(str, groups))))
        kernel = scorer.compare(*sets)["kid"]
        found.append((kernel.value, kernel.error, kernel_distance(*(s.cloud for s in sets)).value))
    values, errors, plain = np.array(found).T
    margin = 3 * values.std() / np.sqrt(len(values))
    assert abs(values.mean()) < margin < -plain.mean() / 2
    assert np.mean(abs(values) < 2 * errors) > 0.92


@pytest.mark.parametrize("counts", [(2, 3), (3, 2), (3, 4), (2, 5)])
def test_counts_a_prompt_need_not_divide_each_other(counts):
    """With no noise, the sets are equal. Leaving out the twins alone gives -0.14 to -0.4."""
    centres, sets = 2 * np.random.default_rng(0).normal(size=(16, 12)), []
    for count in counts:
        groups = np.arange(16 * count) % 16
        sets.append(Statistics("", len(groups), centres[groups], prompts=list(map(str, groups))))
    assert Scorer(thumbnail_extractor()).compare(*sets)["kid"].value == pytest.approx(0, abs=0.03)


def drawn(folder, prompts, noise, recorded=True):
    """Each image is its prompt's own pattern, a little disturbed."""
    folder.mkdir()
    for index, prompt in enumerate(prompts):
        info = PngImagePlugin.PngInfo()
        info.add_text("vargen", json.dumps({"prompt": prompt}))
        pixels = np.random.default_rng(ord(prompt)).integers(0, 250, (2, 2, 3), np.uint8) + noise
        Image.fromarray(pixels).save(folder / f"{index}.png", pnginfo=info if recorded else None)
    return folder


@pytest.mark.parametrize("form", ["folder", "stray", "images.npz", "statistics.npz", "captions"])
def test_score_knows_shared_prompts_in_every_form(tmp_path, capsys, monkeypatch, form):
    monkeypatch.setattr(choice, "load_extractor", lambda *_: thumbnail_extractor())
    ours = drawn(tmp_path / "ours", "abcdefgh", 0, recorded=form != "captions")
    theirs, options = drawn(tmp_path / "theirs", "hgfedcba", 1), []
    if form == "stray":
        Image.open(theirs / "0.png").save(theirs / "8.png")
    elif form == "images.npz":
        write_adm_npz(open_images(theirs), theirs := tmp_path / form)
    elif form == "statistics.npz":
        run(capsys, "score", theirs, "--save-stats", theirs := tmp_path / form)
    elif form == "captions":
        (tmp_path / "p.txt").write_text("\n".join("abcdefgh"))
        options = ["--prompts", tmp_path / "p.txt", "--no-clip"]
    _, out, err = run(capsys, "score", ours, "--reference", theirs, "--json", *options)
    assert json.loads(out)["kid"] == pytest.approx(0, abs=0.015 if form == "stray" else 0.001)
    assert "precision" not in json.loads(out) and "same prompts" in err


@pytest.mark.parametrize("form", ["all", "one uncaptioned", "one recorded"])
def test_given_prompts_count_in_a_sample_and_in_its_statistics(tmp_path, capsys, monkeypatch, form):
    monkeypatch.setattr(choice, "load_extractor", lambda *_: thumbnail_extractor())
    prompts, table, saved = "abcdefgh" * 2, tmp_path / "p.csv", tmp_path / "saved.npz"
    ours, theirs = drawn(tmp_path / "a", prompts, 0, False), drawn(tmp_path / "b", prompts, 1)
    rows = [f"{index}.png,{prompt}" for index, prompt in enumerate(prompts)]
    table.write_text("\n".join(["file_name,prompt", *rows[form == "one uncaptioned" :]]))
    if form == "one recorded":
        (drawn(tmp_path / "c", "a", 0) / "0.png").replace(ours / "0.png")
    given = ["--prompts", table, "--no-clip", "--save-stats", saved]
    for sample, reference, options in ((ours, theirs, given), (theirs, saved, [])):
        _, out, err = run(capsys, "score", sample, "--reference", reference, "--json", *options)
        # Captioned statistics may be of photographs, for which the first release was right.
        assert ("precision" in json.loads(out)) == (reference == saved)
        assert ("unless it holds photographs" in err) == (reference == saved)
        assert "same prompts" in err
        assert json.loads(out)["kid"] == pytest.approx(0, abs=0.005)


@pytest.mark.parametrize(("ours", "theirs"), [("abcd", "efgh"), ("aaaa", "aaaa")])
def test_other_prompts_or_a_single_one_need_no_correction(tmp_path, ours, theirs):
    scorer = Scorer(thumbnail_extractor())
    sets = [scorer.read(drawn(tmp_path / str(n), one, n)) for n, one in enumerate((ours, theirs))]
    scores = scorer.compare(*sets)
    assert scores["kid"].value == kernel_distance(*(one.cloud for one in sets)).value
    assert "precision" in scores


@pytest.mark.parametrize("saved", [False, True])
def test_the_same_seeds_of_a_single_prompt_are_twins(tmp_path, capsys, monkeypatch, saved):
    monkeypatch.setattr(choice, "load_extractor", lambda *_: thumbnail_extractor())
    ours, theirs = drawn(tmp_path / "a", "abcdefgh", 0), drawn(tmp_path / "b", "hgfedcba", 1)
    for path in tmp_path.glob("[ab]/*.png"):
        image, info = Image.open(path).copy(), PngImagePlugin.PngInfo()
        seed = ord(json.loads(image.info["vargen"])["prompt"]) - ord("a")
        info.add_text("vargen", json.dumps({"prompt": "fox", "seed": seed}))
        image.save(path, pnginfo=info)
    if saved:
        run(capsys, "score", theirs, "--save-stats", theirs := tmp_path / "b.npz")
    _, out, err = run(capsys, "score", ours, "--reference", theirs, "--json")
    assert json.loads(out)["kid"] == pytest.approx(0, abs=0.001)
    assert "precision" in json.loads(out) and "same prompt and seeds" in err


@pytest.mark.parametrize(("first", "count"), [(1, 8), (2, 4), (3, 12)])
def test_shared_seeds_choose_the_twins_of_several_prompts(first, count):
    random, scorer, found = np.random.default_rng(0), Scorer(thumbnail_extractor()), []
    for _ in range(100):
        centres, noise = random.normal(size=(2, 16)), random.normal(size=(2, 32, 16))
        sets = []
        for start, each in ((0, 8), (first, count)):  # as --seed START --num-images EACH draws them
            prompts, seeds = np.repeat([0, 1], each), start + np.arange(2 * each)
            points = centres[prompts] + noise[prompts, seeds]
            points += 0.1 * random.normal(size=points.shape)
            records = {"prompts": list(map(str, prompts)), "seeds": list(map(str, seeds))}
            sets.append(Statistics("set", 2 * each, points.astype("f"), **records))
        found.append(scorer.compare(*sets)["kid"].value)
    assert abs(np.mean(found)) < 3 * np.std(found) / np.sqrt(len(found))


def test_twins_that_no_file_records_are_seen(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(choice, "load_extractor", lambda *_: thumbnail_extractor())
    ours = drawn(tmp_path / "ours", "abcdefghijklmnop", 0, recorded=False)
    theirs = drawn(tmp_path / "theirs", "ponmlkjihgfedcba", 3, recorded=False)
    assert "16 images have a near twin" in run(capsys, "score", ours, "--reference", theirs)[2]


@pytest.mark.parametrize(
    ("ours", "theirs", "width", "spread"),
    [(2, 2, 4, 1), (24, 24, 2, 1), (24, 24, 64, 1), (6, 200, 2, 1), (20, 200, 64, 0.5)],
)
def test_independent_sets_show_no_twins(ours, theirs, width, spread):
    random = np.random.default_rng(0)
    for _ in range(100):
        sets = spread * random.normal(size=(ours, width)), random.normal(size=(theirs, width))
        assert count_twins(*map(Cloud, sets)) == 0


def test_few_unrecorded_prompts_show_in_a_kernel_distance_far_below_zero():
    draw, _ = generator(40, 40, 4, 0.3)
    sets = [Statistics("", count, draw()[:count]) for count in (24, 40)]
    assert count_twins(*(one.cloud for one in sets)) == 0
    assert "far below zero" in shared_prompts_warning(*sets)


@pytest.mark.parametrize("counts", [(2, 2), (8, 8), (24, 40), (200, 10), (10, 200)])
def test_independent_sets_get_no_warning(counts):
    random = np.random.default_rng(0)
    for width in (4, 64) * 50:
        sets = [Statistics("", n, random.normal(size=(n, width))) for n in counts]
        assert shared_prompts_warning(*sets) is None
