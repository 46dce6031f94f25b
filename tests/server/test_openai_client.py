"""OpenAI's own client against a real `vargen serve`."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from PIL import ExifTags, Image
from server_kit import KEY, metric, opened, png, same, server_process

from vargen.png import read_settings, save_image

pytestmark = pytest.mark.slow
AUTH = {"Authorization": f"Bearer {KEY}"}
GENERATE, EDIT = "/v1/images/generations", "/v1/images/edits"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = ("--max-body-mb", "1", "--max-pixels", "300000", "--max-schedulers", "2")
    options = ("-m", "mini", "-m", "mini-lpd", "--api-key", "other", "--api-key", KEY, *limits)
    names = ("--served-model-name", "mini", "--served-model-name", "my/lpd")
    with server_process(tmp_path_factory.mktemp("serve") / "log", *options, *names) as running:
        yield running


def draw(server, prompt="fox", n=1, **fields):
    return server.client.images.generate(prompt=prompt, n=n, extra_body=fields)


def test_a_reply_holds_pythons_images_with_their_settings(server, mini, tmp_path):
    options = {"seed": 3, "guidance_scale": 1.5, "top_k": 50, "negative_prompt": "cat"}
    idle = {"quality": "hd", "store": False, "background": "opaque"}
    reply = draw(server, n=2, method="sjd:window=4", temperature=None, **options, **idle)
    expected = mini("fox", num_images_per_prompt=2, method="sjd:window=4", **options)
    for drawn, image, stats in zip(reply.data, expected.images, expected.stats, strict=True):
        assert same(drawn.b64_json, image)
        assert drawn.steps == stats.steps and drawn.seconds > 0 and drawn.url is None
    assert [drawn.seed for drawn in reply.data] == [3, 4]
    assert (reply.model, reply.size, reply.warnings) == ("mini", "64x64", [])
    assert reply.usage.output_tokens == expected.tokens.numel()
    (tmp_path / "a.png").write_bytes(base64.b64decode(reply.data[1].b64_json))
    assert read_settings(tmp_path / "a.png") == expected.settings[1]


def test_a_reply_does_not_depend_on_what_else_runs(server, mini):
    methods = ["exact", "ar", "mc-sjd:window=8"]  # one more than there may be schedulers
    calls = [
        {"prompt": p, "seed": i, "method": methods[i % 3], "guidance_scale": 1 + i % 4}
        for i, p in enumerate(["fox", "red apple", "flat rocket on blue"] * 2)
    ]
    with ThreadPoolExecutor(len(calls) + 1) as pool:
        bad = pool.submit(draw, server, "qqq")
        replies = list(pool.map(lambda call: draw(server, **call), calls))
    assert isinstance(bad.exception(), openai.BadRequestError)
    for reply, call in zip(replies, calls, strict=True):
        assert same(reply.data[0].b64_json, mini(**call).images[0])


def test_a_stream_gives_previews_and_then_each_image(server, mini):
    events = list(
        server.client.images.generate(
            prompt="fox", n=2, stream=True, partial_images=2, extra_body={"seed": 5, "method": "ar"}
        )
    )
    for index, image in enumerate(mini("fox", seed=5, num_images_per_prompt=2).images):
        *previews, last = [event for event in events if event.index == index]
        assert [one.type for one in previews] == ["image_generation.partial_image"] * 2
        assert [one.partial_image_index for one in previews] == [0, 1]
        assert [one.share for one in previews] == pytest.approx([1 / 3, 2 / 3], abs=0.01)
        assert (last.type, last.seed) == ("image_generation.completed", 5 + index)
        assert same(last.b64_json, image) and last.usage.output_tokens == 256
        errors = np.abs(np.array(opened(previews[1].b64_json), int) - image).mean(axis=(1, 2))
        assert errors[:16].mean() < 4 < errors[-8:].mean()
    with pytest.raises(openai.BadRequestError, match="knows no word"):
        server.client.images.generate(prompt="qqq", stream=True)


def test_edits_from_a_form_from_json_and_in_a_stream(server, mini):
    image = mini("red apple", seed=0).images[0].resize((300, 200))
    white = Image.new("L", (150, 100))
    white.paste(255, (0, 51, 150, 100))
    with pytest.warns(UserWarning, match="squeezed"):
        expected = mini("fox", seed=1, image=image, mask_image=white).images[0]
    hole = Image.merge("LA", [Image.new("L", white.size, 255), white.point(lambda x: 255 - x)])
    edit = {"prompt": "fox", "image": png(image), "extra_body": {"seed": 1}}
    for mask in (white, hole):
        reply = server.client.images.edit(**edit, mask=png(mask))
        assert same(reply.data[0].b64_json, expected) and "squeezed" in reply.warnings[0]
    edit["image"] = [("a.png", png(image), "image/png")]
    *_, last = server.client.images.edit(**edit, mask=png(white), stream=True, partial_images=1)
    assert last.type == "image_edit.completed" and same(last.b64_json, expected)
    urls = [f"data:image/png;base64,{base64.b64encode(png(x)).decode()}" for x in (image, white)]
    body = {"prompt": "fox", "seed": 1, "images": [{"image_url": urls[0]}]}
    reply = server.http.post(EDIT, json=body | {"mask": {"image_url": urls[1]}}, headers=AUTH)
    assert same(reply.json()["data"][0]["b64_json"], expected)
    plain = body | {"mask_box": [99, 99, 199, 199], "keep_original": False}
    assert server.http.post(EDIT, json=plain, headers=AUTH).json()["size"] == "64x64"


def test_an_edit_keeps_the_upload_unless_told_otherwise(server, mini, vargen):
    photo, box = mini("red apple", seed=0).images[0].resize((300, 200)), (220, 80, 290, 180)

    def edit(size="auto", **fields):
        fields |= {"seed": 1, "mask_box": ",".join(map(str, box))}
        return server.client.images.edit(
            prompt="fox", image=png(photo), size=size, extra_body=fields
        )

    expected, reply = mini("fox", seed=1, image=photo, mask_box=box).images[0], edit()
    assert same(reply.data[0].b64_json, expected) and reply.size == "300x200"
    Path("sent.png").write_bytes(base64.b64decode(reply.data[0].b64_json))
    photo.save("photo.png")
    vargen("generate", "--from", "sent.png", "--image", "photo.png", "-o", "again.png")
    assert same(reply.data[0].b64_json, Image.open("again.png"))
    assert same(edit("200x200").data[0].b64_json, expected.crop((100, 0, 300, 200)))
    assert opened(edit("150x100").data[0].b64_json).size == (150, 100)
    with pytest.raises(openai.BadRequestError, match="16,383"):
        edit("20000x1")
    with pytest.warns(UserWarning, match="cropped"):
        plain = mini("fox", seed=1, image=photo, mask_box=box, keep_original=False).images[0]
    reply = edit(keep_original=False)
    assert same(reply.data[0].b64_json, plain) and "cropped" in reply.warnings[0]


@pytest.mark.parametrize("turned", [False, True])
def test_a_size_may_crop_the_upload_but_not_its_mask(server, turned):
    order = slice(None, None, -1 if turned else 1)
    image = png(Image.new("RGB", (300, 200)[order]))

    def edit(end, size):
        box = ",".join(map(str, (*(51, 20)[order], *(end, 60)[order])))
        fields = {"image": image, "size": size, "extra_body": {"mask_box": box}}
        return server.client.images.edit(prompt="fox", **fields)

    assert "is cropped around the mask and sent at 100x100" in edit(251, "100x100").warnings[-1]
    with pytest.raises(openai.BadRequestError, match=r"200x200 pixels.*201.*Use auto") as refusal:
        edit(252, "100x100")
    assert refusal.value.param == "size"
    assert "cropped" not in edit(252, "{}x{}".format(*(150, 100)[order])).warnings[-1]


def test_an_uploads_transparency_outside_the_mask_stays(server):
    image = Image.new("RGBA", (96, 64), (10, 20, 30, 51))
    edit = {"prompt": "fox", "image": png(image), "extra_body": {"mask_box": "0,32,32,64"}}
    for fields, background, colour in (
        ({}, "transparent", (10, 20, 30, 51)),
        ({"size": "64x64"}, "transparent", (10, 20, 30, 51)),
        ({"background": "opaque"}, "opaque", (206, 208, 210)),
        ({"output_format": "jpeg"}, "opaque", (206, 208, 210)),
    ):
        reply = server.client.images.edit(**edit, **fields)
        assert reply.background == background
        assert opened(reply.data[0].b64_json).getpixel((60, 0)) == pytest.approx(colour, abs=1)


@pytest.mark.parametrize(
    ("size", "keep"),
    [("256x256", None), ("40x40", None), ("48x32", True), ("80x80", True), ("128x128", False)],
)
def test_a_resized_reply_is_redrawn_without_a_false_warning(server, mini, vargen, size, keep):
    (photo := mini("red apple", seed=0).images[0].resize((96, 64))).save("photo.png")
    if keep is None:
        reply, inputs = draw(server, size=size, seed=1), ()
    else:
        fields = {"seed": 1, "mask_box": "40,32,80,64", "keep_original": keep}
        reply = server.client.images.edit(
            prompt="fox", image=png(photo), size=size, extra_body=fields
        )
        inputs = ("--image", "photo.png")
    Path("sent.png").write_bytes(base64.b64decode(reply.data[0].b64_json))
    settings = read_settings("sent.png")
    assert settings.mask_box == (None if keep is None else [40, 32, 80, 64])
    said = vargen("generate", "--from", "sent.png", *inputs, "-o", "again.png").err
    assert "sent.png" not in said and read_settings("again.png") == settings
    if keep is None:
        save_image(Image.open("sent.png").rotate(180), "turned.png", settings)
        said = vargen("generate", "--from", "turned.png", "-o", "other.png").err
        assert "another picture" in " ".join(said.split())


def test_an_images_own_transparency_is_its_mask(server, mini):
    image = mini("red apple", seed=0).images[0].convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 32, 64, 64))
    reply = server.client.images.edit(prompt="fox", image=png(image), extra_body={"seed": 2})
    assert same(reply.data[0].b64_json, mini("fox", seed=2, image=image).images[0])


@pytest.mark.parametrize(
    ("files", "param", "message"),
    [
        ({"image": png(Image.new("RGB", (8, 8)))}, "mask", "cannot edit an image by instruction"),
        ({"image": b"text"}, "image", "no format"),
        ({"image": png(Image.new("1", (600, 600)))}, "image", "300,000 pixels"),
        (
            {"image": png(Image.new("1", (8, 8))), "mask": png(Image.new("1", (4, 8)))},
            "mask",
            "4x8",
        ),
        ({"image": [png(Image.new("1", (8, 8)))] * 2}, "image", "one image"),
        ({"image": png(Image.new("LA", (8, 8))), "model": "my/lpd"}, None, "raster order"),
    ],
    ids=range(6),
)
def test_bad_edits(server, files, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        server.client.images.edit(prompt="fox", **files)
    assert caught.value.param == param


def test_what_an_untouched_open_webui_sends(server, mini):
    body = {"model": "dall-e-2", "prompt": "a fox at qqq", "n": 1, "size": "512x512"}
    reply = server.http.post(GENERATE, json=body | {"response_format": "b64_json"}, headers=AUTH)
    (drawn,), about = reply.json()["data"], reply.json()
    native = mini("fox", seed=drawn["seed"]).images[0]
    assert same(drawn["b64_json"], native.resize((512, 512), Image.Resampling.LANCZOS))
    assert (about["size"], about["native_size"], "url" in drawn) == ("512x512", "64x64", False)
    assert "resized" in about["warnings"][0] and "qqq" in about["warnings"][1]


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_other_formats(server, kind):
    small, large = (draw(server, seed=0, output_format=kind, output_compression=q) for q in (5, 99))
    assert opened(small.data[0].b64_json).format == kind.upper()
    assert len(small.data[0].b64_json) < len(large.data[0].b64_json)
    url = draw(server, output_format=kind, response_format="url").data[0].url
    assert url.startswith(f"data:image/{kind};base64,")


def test_models(server):
    assert [model.id for model in server.client.models.list()] == ["mini", "my/lpd"]
    assert server.client.models.retrieve("my/lpd").default_method == "locality"
    assert draw(server, model="my/lpd").method == "locality"
    with pytest.raises(openai.NotFoundError, match="Choose from: mini, my/lpd") as caught:
        draw(server, model="mini-lpd")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"n": 11}, "n", "from 1 to 10"),
        ({"n": True}, None, "true or false"),
        ({"prompt": "fox " * 1001}, "prompt", "limit is 4,000"),
        ({"prompt": " "}, "prompt", "empty"),
        ({"prompt": ["fox"]}, "prompt", "string"),
        ({"negative_prompt": "x" * 4001}, "negative_prompt", "limit"),
        ({"size": "64x128"}, "size", "auto, 64x64"),
        ({"size": "1024x1024"}, "size", "300,000 pixels"),
        ({"size": "large"}, "size", "auto, 64x64"),
        ({"seed": 2**63}, "seed", "nearest valid"),
        ({"temperature": -1}, "temperature", "from 0"),
        ({"guidance_scale": "nan"}, "guidance_scale", "a number"),
        ({"guidance_power": 1}, None, "no meaning"),
        ({"output_format": "svg"}, "output_format", "'png'"),
        ({"background": "transparent"}, "background", "Use opaque or auto"),
        ({"store": True}, "store", "stores nothing"),
        ({"partial_images": 4}, "partial_images", "3"),
        ({"guidance": 2}, "guidance", "Did you mean guidance_scale"),
        ({"num_inference_steps": 20}, "num_inference_steps", "method"),
        ({"method": "exakt"}, "method", "Did you mean 'exact'"),
        ({"method": "code"}, "method", "does not suit"),
        ({"method": "sjd:window=65"}, "method", "window to 64"),
        ({"method": "sjd:draft=mini"}, "method", "not loaded at the start"),
        ({"method": "sjd:draft=./folder"}, "method", "not loaded at the start"),
    ],
)
def test_refusals_name_the_field_and_the_fix(server, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        draw(server, **fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert caught.value.response.headers["x-should-retry"] == "false"
    assert caught.value.body["message"] in server.log.read_text()


@pytest.mark.parametrize(
    ("path", "content", "status", "message"),
    [
        (GENERATE, b"{", 400, "not valid JSON"),
        (GENERATE, b"[" * 100_000, 400, "not valid JSON"),
        (GENERATE, b'"fox"', 400, "an object"),
        (GENERATE, b"{}", 400, "prompt"),
        (GENERATE, rb'{"prompt": "fox \ud800"}', 400, "prompt"),
        (GENERATE, b" " * 1_000_001, 413, "1 MB"),
        (GENERATE, iter([b" " * 600_000] * 2), 413, "1 MB"),
        (EDIT, b'{"prompt": "fox", "images": [{"file_id": "a"}]}', 400, "stores no files"),
        ("/images/generations", b"{}", 404, "ends in /v1"),
        ("/v1/images/variations", b"{}", 404, "is not supported"),
    ],
    ids=range(10),
)
def test_bad_bodies(server, path, content, status, message):
    reply = server.http.post(path, content=content, headers=AUTH)
    assert reply.status_code == status and message in reply.json()["error"]["message"]


def test_an_edit_can_name_no_url_and_no_path(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(Image.new("LA", (8, 8))))
    for place in (f"{server.url}/models", str(path), path.as_uri()):
        body = {"prompt": "fox", "images": [{"image_url": place}]}
        assert "fetches nothing" in server.http.post(EDIT, json=body, headers=AUTH).text
        form = {"prompt": (None, "fox"), "image": (None, place)}
        assert "must be a file" in server.http.post(EDIT, files=form, headers=AUTH).text


def test_the_key_guards_all_but_the_open_routes(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    assert server.http.post(GENERATE, json={"prompt": "fox"}).status_code == 401
    assert server.client.with_options(api_key="other").models.list().data
    assert all(server.http.get(path).status_code == 200 for path in ("/health", "/docs"))
    page = server.http.get("/openapi.json").json()
    assert "multipart/form-data" in page["paths"][EDIT]["post"]["requestBody"]["content"]
    assert "guidance_scale" in page["components"]["schemas"]["Generation"]["properties"]


def test_by_default_no_other_origin_is_allowed(server):
    headers = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    reply = server.http.options(GENERATE, headers=headers)
    assert reply.status_code == 403 and "--allow-origin" in reply.text
    assert "access-control-allow-origin" not in reply.headers


def test_a_phones_photograph_is_within_the_default_limits(tmp_path, mini):
    exif, photo = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    mini("fox", seed=0).images[0].resize((5712, 4284)).save(photo, "JPEG", exif=exif)
    mask = Image.new("L", (3, 4))
    mask.paste(255, (0, 2, 3, 4))
    with server_process(tmp_path / "log", "--log-level", "warning") as server:
        edit = {"image": photo.getvalue(), "mask": png(mask), "extra_body": {"seed": 1}}
        with pytest.raises(openai.BadRequestError, match="fewer images"):
            server.client.images.edit(prompt="fox", n=10, **edit)
        reply = server.client.images.edit(prompt="fox", output_format="jpeg", **edit)
    assert not reply.warnings and opened(reply.data[0].b64_json).size == (4284, 5712)
    assert "INFO" not in server.log.read_text() and "anyone" not in server.log.read_text()


def test_metrics_count_the_work(server):
    names = ("request_success_total", "images_total", "generation_tokens_total")
    before = [metric(server, name) for name in names]
    draw(server, n=2)
    assert [metric(server, name) - was for name, was in zip(names, before, strict=True)] == [
        1,
        2,
        512,
    ]


def test_the_manuals_example(server, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "server.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(openai, "OpenAI", lambda **_: server.client)
    exec(page.split("```python\n")[1].split("```")[0], {})
    assert read_settings("apple.png").seed == 7
    assert capsys.readouterr().out.endswith("image_generation.completed\n")
