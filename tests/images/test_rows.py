"""How a row's images are found, keyed and refused."""

import base64
import io
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from rlhf.config.schema import DataConfig
from rlhf.data import image_store
from rlhf.data.audit import checked
from rlhf.data.examples import ExampleEncoder, mark_trained
from rlhf.data.image_files import open_image
from rlhf.data.image_store import decode_with_images, locate_tokens
from rlhf.data.prompts import encode_prompts
from rlhf.data.sets import EncodedSet
from rlhf.data.splits import load_sources
from rlhf.errors import UserError
from rlhf.models.loading.policy_files import PolicyFiles
from rlhf.models.loading.pretrained import Pretrained
from tests.helpers import tiny
from tests.helpers.byte_models import END, assistant, user
from tests.helpers.vision import needs_images, picture, question

pytestmark = needs_images

TEXT = {"type": "text", "text": "What?"}


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


URI = "data:image/png;base64," + base64.b64encode(png(picture(0))).decode()


@pytest.fixture
def store(checkpoint):
    source = Pretrained(checkpoint("llava"), "model.name")
    return PolicyFiles(source, DataConfig()).image_store


def encoded(store, rows, encode=None, **options):
    """Encode rows that are held in memory, or the file that `rows` names."""
    path = rows if isinstance(rows, str) else "python:dataset"
    sources, _ = load_sources(DataConfig(path=path, **options), False, objects={path: rows})
    encode = encode or partial(encode_prompts, store.tokenizer, images=store)
    return EncodedSet(sources, encode, "rows", None, "")


def key_of(prompt):
    return locate_tokens(min(prompt.tokens))[0]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What?", "image": "pictures/a.png"},
        {"prompt": "<image>What?", "Images": ["pictures/a.png"]},
        {"prompt": [user("What?")], "image": None, "images": '["pictures/a.png"]'},
        {"prompt": [user([{"type": "image"}, TEXT])], "images": [URI]},
        {"prompt": [user([{"type": "image", "index": 0, "text": None}, TEXT])], "image": URI},
        {"prompt": [user([{"type": "image", "path": "pictures/a.png"}, TEXT])]},
        {"prompt": [user([{"type": "image_url", "image_url": {"url": URI}}, TEXT])]},
        {"prompt": [user([{"type": "image", "base64": URI.partition(",")[2]}, TEXT])]},
        {"prompt": [user("What?", images=["pictures/a.png"])]},
        {
            "conversations": [
                {"from": "human", "value": "<image>What?"},
                {"from": "gpt", "value": "A blot."},
            ],
            "image": "pictures/a.png",
        },
    ],
)
def test_every_spelling_of_an_image_gives_the_same_prompt(store, tmp_path, row):
    (tmp_path / "pictures").mkdir()
    picture(0).save(tmp_path / "pictures" / "a.png")
    prompt = encoded(store, tiny.write_rows(tmp_path / "rows.jsonl", [row]))[0]
    pixels = store.model_inputs(key_of(prompt))["pixel_values"]

    assert prompt.tokens == encoded(store, [{"prompt": [question(picture(0), "What?")]}])[0].tokens
    assert decode_with_images(store.tokenizer, prompt.tokens) == "<bos>u:<image>What?<end>a:"
    assert prompt.messages in ([user("<image>What?")], [user("What?")])
    expected = store.processor.image_processor(picture(0), return_tensors="pt")["pixel_values"]
    assert torch.equal(pixels, expected)


def test_a_data_set_gives_the_same_rows_from_memory_and_from_parquet(store, tmp_path):
    rows = [{"prompt": "What?", "images": [picture(seed), picture(9)]} for seed in range(3)]
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(tmp_path / "rows.parquet")

    from_parquet = encoded(store, str(tmp_path / "rows.parquet"))
    assert from_parquet.fingerprint == encoded(store, dataset).fingerprint
    assert from_parquet.fingerprint == encoded(store, rows).fingerprint
    assert from_parquet[1].columns["images"] == rows[1]["images"]
    assert store.model_inputs(key_of(from_parquet[1]))
    assert isinstance(dataset[0]["images"][0], Image.Image)  # the user's own is left as it was


def test_a_reward_gets_images_that_the_model_is_not_shown(store):
    dataset = datasets.Dataset.from_list([{"prompt": "What?", "image": picture(0)}])
    prompt = encoded(store, dataset, image_column=None)[0]
    assert min(prompt.tokens) >= 0
    assert prompt.columns["image"] == picture(0)


def test_a_data_sets_transform_gets_decoded_images(store):
    def mirror(batch):
        images = [image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for image in batch["image"]]
        return batch | {"image": images}

    dataset = datasets.Dataset.from_list([{"prompt": "?", "image": picture(0)}])
    prompt = encoded(store, dataset.with_transform(mirror))[0]
    assert prompt.columns["image"] == mirror({"image": [picture(0)]})["image"][0]
    assert store.model_inputs(key_of(prompt))


def test_one_pixel_changes_the_tokens_and_the_fingerprint(store):
    changed = picture(0)
    changed.putpixel((5, 5), (1, 2, 3))
    first, second = (encoded(store, [{"prompt": "?", "image": i}]) for i in (picture(0), changed))
    assert first.fingerprint != second.fingerprint
    assert not {token for token in first[0].tokens if token < 0} & set(second[0].tokens)


def test_images_whose_digests_begin_alike_keep_apart(store, monkeypatch):
    monkeypatch.setattr(image_store, "KEY_BITS", 1)
    prompts = encoded(store, [{"prompt": "?", "image": picture(seed % 5)} for seed in range(10)])
    keys = [key_of(prompts[index]) for index in range(10)]
    assert len(set(keys)) == 5
    assert keys[:5] == keys[5:]


def test_a_photograph_is_turned_upright(store, tmp_path):
    orientation = Image.Exif()
    orientation[0x0112] = 6  # the camera was held on its side
    picture(0).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=orientation)
    rows = [{"prompt": "?", "image": image} for image in (tmp_path / "a.png", picture(0))]
    prompts = encoded(store, rows)
    assert prompts[0].tokens == prompts[1].tokens


def test_an_index_chooses_among_the_columns_images(store):
    parts = [{"type": "image", "index": 1}, {"type": "image", "index": 0}]
    rows = [
        {"prompt": [user(parts)], "images": [picture(0), picture(1)]},
        {"prompt": [question(picture(1), picture(0))]},
    ]
    prompts = encoded(store, rows)
    assert prompts[0].tokens == prompts[1].tokens


def test_only_replies_are_trained_when_a_later_turn_has_an_image(store):
    messages = [question("One", picture(0)), assistant("A"), question(picture(1)), assistant("B")]
    encoder = ExampleEncoder(store.tokenizer, frozenset({END}), store)
    (episode,) = encoded(store, [{"messages": messages}], encoder.demonstrations)[0].responses
    text = mark_trained(store.tokenizer, episode)
    assert text == "<bos>u:One<image><end>a:[[A<end>]]u:<image><end>a:[[B<end>]]"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "absent.png"}, "absent.png is no file"),
        ({"image": b"GIF? no"}, "is in none of the formats"),
        ({"image": png(picture(0))[:200]}, "cannot be read"),
        ({"image": "x" * 5000}, "neither a path nor"),
        ({"image": 7}, "of the type int"),
        ({"image": torch.zeros(3, 8, 8)}, "of the type Tensor"),
        ({"image": URI, "images": [URI]}, "both image and images"),
        ({"prompt": "<image><image>", "image": URI}, r"1 image\(s\) .* 2 place"),
        ({"prompt": "<image>", "images": [URI, URI]}, r"2 image\(s\) .* 1 place"),
        ({"prompt": [user([{"type": "image"}])]}, r"0 image\(s\) .* 1 place"),
        ({"prompt": [question(picture(0))], "image": URI}, r"1 image\(s\) .* 0 place"),
        ({"prompt": [question(picture(0), "<image>")]}, "either a part or a mark"),
        ({"prompt": "<image>What?"}, "where it has no image"),
        ({"prompt": [user("?"), assistant("", images=[URI]), user("?")]}, "an assistant's"),
        ({"prompt": [user([{"type": "video", "path": "a.mp4"}])]}, "a part of type video"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(store, row, cause):
    with pytest.raises(UserError, match=f"row 2: .*{cause}"):
        encoded(store, [{"prompt": "Fine."}, {"prompt": "What?"} | row])


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"chat": False}, "in a chat template"), ({"image_column": "foto"}, "no column foto")],
)
def test_settings_that_would_lose_the_image_are_refused(store, options, cause):
    with pytest.raises(UserError, match=cause):
        encoded(store, [{"prompt": "What?", "image": URI}], **options)


def test_a_template_that_drops_images_is_refused(store):
    store.tokenizer.chat_template = "{{ messages[0].content[-1].text }}"
    with pytest.raises(UserError, match="writes <image> 0 times for 1 image"):
        encoded(store, [{"prompt": "What?", "image": URI}])


def test_a_file_that_changes_during_the_run_is_refused(store, tmp_path):
    picture(0).save(tmp_path / "a.png")
    key = key_of(encoded(store, [{"prompt": "?", "image": str(tmp_path / "a.png")}])[0])
    picture(1).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="row 1: its image has changed"):
        store.model_inputs(key)


def test_no_url_is_fetched(store, tmp_path):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    picture(0).save(tmp_path / "a.png")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        in_column = [{"prompt": "?", "image": url}]
        in_part = [{"prompt": [user([{"type": "image_url", "image_url": {"url": url}}])]}]
        in_feature = datasets.Dataset.from_list(in_column).cast_column("image", datasets.Image())
        for rows in (in_column, in_part, in_feature):
            with pytest.raises(UserError, match="no URL is fetched"):
                encoded(store, rows)
        server.shutdown()
    assert requests == []


def test_an_image_is_refused_if_transformers_is_too_old(store, monkeypatch):
    monkeypatch.setattr("rlhf.utils.versions.transformers.__version__", "5.17.0")
    with pytest.raises(UserError, match=r"needs transformers 5\.18 or newer, and 5\.17\.0"):
        store.add(picture(0), partial(picture, 0), "row 1")


def as_opened(image, folder, kind="PNG", **options):
    image.save(folder / "a", kind, **options)
    return np.asarray(open_image("a", folder)).tolist()


BLACK, GREY, WHITE = [0] * 3, [128] * 3, [255] * 3


def test_what_is_transparent_shows_a_white_ground(tmp_path):
    drawing = Image.fromarray(np.uint8([[[0, 0, 0, 255], [0, 0, 0, 127], [0, 0, 0, 0]]]))
    assert np.asarray(open_image(drawing, tmp_path)).tolist() == [[BLACK, GREY, WHITE]]
    for image in (drawing, drawing.convert("LA")):
        assert as_opened(image, tmp_path) == [[BLACK, GREY, WHITE]]

    indexed = Image.frombytes("P", (2, 1), bytes([0, 1]))
    indexed.putpalette([0, 0, 0, 9, 9, 9])
    for kind in ("PNG", "GIF"):
        assert as_opened(indexed, tmp_path, kind, transparency=1) == [[BLACK, WHITE]]
    keyed = indexed.convert("RGB")
    assert as_opened(keyed, tmp_path, transparency=(9, 9, 9)) == [[BLACK, WHITE]]


def test_a_white_drawing_does_not_vanish_into_its_ground(tmp_path):
    drawing = Image.fromarray(np.uint8([[[255, 255, 255, 255], [255, 255, 255, 0]]]))
    assert as_opened(drawing, tmp_path) == [[WHITE, BLACK]]


@pytest.mark.parametrize(
    ("levels", "kind"),
    [
        (np.uint16([0, 32896, 65535]), "PNG"),
        (np.array([0, 32896, 65535], ">u2"), "TIFF"),
        (np.int32([0, 32896, 65535]), "TIFF"),
        (np.int32([0, 128, 255]), "TIFF"),
        (np.float32([0, 0.502, 1]), "TIFF"),
    ],
)
def test_levels_of_more_than_8_bits_are_scaled(tmp_path, levels, kind):
    assert as_opened(Image.fromarray(levels[None]), tmp_path, kind) == [[BLACK, GREY, WHITE]]


def test_numbers_that_are_no_levels_of_grey_are_refused(store):
    with pytest.raises(UserError, match=r"row 1: its image .* no levels of grey"):
        encoded(store, [{"prompt": "What?", "image": Image.fromarray(np.float32([[-5, 5]]))}])


@pytest.mark.parametrize("levels", [np.uint8([0, 255]), np.uint16([0, 65535])])
def test_a_photo_is_turned_upright(tmp_path, levels):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert as_opened(Image.fromarray(levels[None]), tmp_path, exif=exif) == [[BLACK], [WHITE]]


def test_an_animation_is_not_cut_to_its_first_frame_unasked(store, tmp_path):
    picture(0).save(tmp_path / "a.gif", save_all=True, append_images=[picture(1)])
    rows = [{"prompt": "What?", "image": str(tmp_path / "a.gif")}]
    encode = checked(partial(encode_prompts, store.tokenizer, images=store), None)
    with pytest.raises(UserError, match="row 1: its image has several frames"):
        encoded(store, rows, encode)
    assert len(encoded(store, rows, encode, strict=False)) == 1
